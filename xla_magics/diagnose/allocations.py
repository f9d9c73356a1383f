"""Read the list of large tensors in a message."""

import itertools
import re
from dataclasses import replace

from xla_magics.diagnose.clean import compact, fold_case
from xla_magics.diagnose.model import Allocation
from xla_magics.diagnose.patterns import find_size, pattern, to_bytes
from xla_magics.diagnose.shapes import Shape, shape_of

_MAX_ENTRIES = 100
_ENTRY = r"(?:(\d{1,3})\. | buffer (\d{1,3}):) size: SIZE"
_SHAPE = r"([a-z]{1,4}\d{0,3}(?:e\dm\d[a-z]{0,4})?\[(?:\d{1,12}(?:,\d{1,12}){0,11})?\])"
_LAYOUT = r"(\{[\d,]{0,40}(?::[a-z\d(),]{0,60})?\})?"
_SHAPE_LINE = f"shape: \\(? {_SHAPE} {_LAYOUT}"
_TENSORFLOW_TYPES = {
    "float": "f32",
    "half": "f16",
    "bfloat16": "bf16",
    "double": "f64",
    "int32": "s32",
    "int64": "s64",
    "uint8": "u8",
    "bool": "pred",
}


def listed_allocations(
    text: str, written: str, space: str | None
) -> tuple[tuple[Allocation, ...], bool]:
    """The numbered entries in compact `text`, and whether several copies were shuffled together."""
    text = _list_for(space or "hbm", text)
    folded = fold_case(text)
    headers = list(pattern(_ENTRY).finditer(folded))
    if not headers:
        return _headless_entry(text), False
    # Copies that were printed in step repeat each header: such a run is one entry.
    runs = [next(run) for _, run in itertools.groupby(headers, _number)]
    ends = [header.start() for header in runs[1:]] + [len(text)]
    numbers = [_number(header) for header in runs]
    climb = numbers[: numbers.index(max(numbers)) + 1]
    shuffled = climb != sorted(climb)
    paths = {compact(path): path for path in re.findall(r'source_file="([^"\n]{1,400})"', written)}
    entries: dict[int, Allocation] = {}
    for header, end in zip(runs, ends, strict=True):
        if _number(header) not in entries and len(entries) < _MAX_ENTRIES:
            size = to_bytes(header[3])
            if shuffled:
                entries[_number(header)] = _entry_by_size(size, folded[header.end() :][:20_000])
            else:
                entry = _entry(size, text[header.end() : end])
                path = paths.get(entry.source_file or "", entry.source_file)
                entries[_number(header)] = replace(entry, source_file=path)
    return tuple(entries[number] for number in sorted(entries)), shuffled


def refused_allocation(folded: str, size: int | None) -> tuple[Allocation, ...]:
    """The one tensor in "Allocation (size=N) would exceed memory"."""
    match = pattern(f"shape='? {_SHAPE} {_LAYOUT}").search(folded)
    return (_shaped(size, match),) if match and size is not None else ()


def tensorflow_allocation(folded: str) -> tuple[Allocation, ...]:
    types = "|".join(_TENSORFLOW_TYPES)
    dims = r"(\[\d{1,12}(?:,\d{1,12}){0,11}\])"
    if not (match := pattern(f"tensor (?:with|of) shape {dims} and type ({types})").search(folded)):
        return ()
    name = _TENSORFLOW_TYPES[match[2]] + match[1]
    shape = Shape.parse(name)
    return (Allocation(shape.size_bytes, name),) if shape else ()


def _list_for(space: str, text: str) -> str:
    """A report can have a list for each memory space, each numbered from 1."""
    titles = list(
        pattern("largest program allocations in (hbm|[vsc]mem)").finditer(fold_case(text))
    )
    start = next((title.end() for title in titles if title[1] == space), 0)
    others = (title.start() for title in titles if title[1] != space and title.start() >= start)
    return text[start : next(others, len(text))]


def _number(header: re.Match[str]) -> int:
    return int(header[1] or header[2])


def _shaped(size: int, match: re.Match[str]) -> Allocation:
    return Allocation(size, match[1], match[2] and match[2].upper())


def _entry(size: int, text: str) -> Allocation:
    folded = fold_case(text)
    shape = pattern(_SHAPE_LINE).search(folded)
    # Labels repeat the metadata, often cut short.
    head = re.split("XLAlabel:", text)[0]
    operator = re.search(r'op_type="([^"]{1,200})"', head) or re.search(
        r'op_name="([^"\[]{1,400})["\[]', head
    )
    label = re.search(r"XLA[lL]abel:%?([\w.-]{1,120}?)(?:=|Allocationtype|Shape:|XLA)", text)
    place = re.search(r'source_file="([^"]{1,400})"source_line=(\d{1,7})(?=\D)', head)
    return replace(
        _shaped(size, shape) if shape else Allocation(size),
        unpadded_bytes=find_size(folded, "unpadded size: SIZE"),
        operator=operator[1] if operator else None,
        label=label[1] if label else None,
        source_file=place[1] if place else None,
        source_line=int(place[2]) if place else None,
    )


def _entry_by_size(size: int, following: str) -> Allocation:
    """The next line may be another copy's, so take the first shape that has the right size."""
    for match in pattern(_SHAPE_LINE).finditer(following):
        entry = _shaped(size, match)
        if (shape := shape_of(entry)) and abs(shape.padded_bytes - size) <= 0.01 * size:
            return replace(entry, unpadded_bytes=shape.size_bytes)
    return Allocation(size)


def _headless_entry(text: str) -> tuple[Allocation, ...]:
    """An entry whose "Size" line was cut off: its shape and layout give the size."""
    match = pattern(_SHAPE_LINE).search(fold_case(text))
    if not match or not (shape := shape_of(_shaped(0, match))):
        return ()
    return (_entry(shape.padded_bytes, text[match.start() :]),)
