"""The reading of the large tensors that a message lists."""

import itertools
import re
from dataclasses import replace

from xla_magics.diagnose.clean import compact, fold_case
from xla_magics.diagnose.model import Allocation
from xla_magics.diagnose.patterns import find_size, pattern, to_bytes
from xla_magics.diagnose.shapes import Shape, shape_of

_MAX_ENTRIES = 100
_SHAPE_SEARCH_CHARACTERS = 20_000  # how far after its header a shuffled entry's shape may be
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
    """Return a report's numbered entries, and whether several copies of it were shuffled together.

    `text` is the compact message. `written` still has its white space, which file paths need.
    """
    text = _list_for_space(space or "hbm", text)
    folded = fold_case(text)
    all_headers = list(pattern(_ENTRY).finditer(folded))
    if not all_headers:
        return _read_headless_entry(text), False
    # Cores that print at the same pace repeat each header: such a run is one entry.
    headers = [next(repeats) for _, repeats in itertools.groupby(all_headers, _entry_number)]
    ends = [header.start() for header in headers[1:]] + [len(text)]
    shuffled = _is_shuffled([_entry_number(header) for header in headers])
    paths = {compact(path): path for path in re.findall(r'source_file="([^"\n]{1,400})"', written)}
    entries: dict[int, Allocation] = {}
    for header, end in zip(headers, ends, strict=True):
        number = _entry_number(header)
        if number in entries or len(entries) >= _MAX_ENTRIES:
            continue
        size, start = to_bytes(header[3]), header.end()
        if shuffled:
            following = folded[start : start + _SHAPE_SEARCH_CHARACTERS]
            entries[number] = _read_shuffled_entry(size, following)
        else:
            entry = _read_entry(size, text[start:end])
            path = paths.get(entry.source_file or "", entry.source_file)
            entries[number] = replace(entry, source_file=path)
    return tuple(entries[number] for number in sorted(entries)), shuffled


def _is_shuffled(numbers: list[int]) -> bool:
    """Whether the entries' numbers ever go down before they first reach the highest."""
    up_to_highest = numbers[: numbers.index(max(numbers)) + 1]
    return up_to_highest != sorted(up_to_highest)


def refused_allocation(folded: str, size: int | None) -> tuple[Allocation, ...]:
    """Return the one tensor in "Allocation (size=N) would exceed memory", if it is named."""
    match = pattern(f"shape='? {_SHAPE} {_LAYOUT}").search(folded)
    return (_with_shape(size, match),) if match and size is not None else ()


def tensorflow_allocation(folded: str) -> tuple[Allocation, ...]:
    """Return the one tensor in TensorFlow's "OOM when allocating tensor", if it is named."""
    types = "|".join(_TENSORFLOW_TYPES)
    dims = r"(\[\d{1,12}(?:,\d{1,12}){0,11}\])"
    if not (match := pattern(f"tensor (?:with|of) shape {dims} and type ({types})").search(folded)):
        return ()
    name = _TENSORFLOW_TYPES[match[2]] + match[1]
    shape = Shape.parse(name)
    return (Allocation(shape.size_bytes, name),) if shape else ()


def _list_for_space(space: str, text: str) -> str:
    """Return the part of a report that lists the tensors in one memory space.

    A report can have a list for each space, each numbered from 1.
    """
    titles = list(
        pattern("largest program allocations in (hbm|[vsc]mem)").finditer(fold_case(text))
    )
    start = next((title.end() for title in titles if title[1] == space), 0)
    others = (title.start() for title in titles if title[1] != space and title.start() >= start)
    return text[start : next(others, len(text))]


def _entry_number(header: re.Match[str]) -> int:
    return int(header[1] or header[2])


def _with_shape(size: int, match: re.Match[str]) -> Allocation:
    """Return a tensor of this size, with the shape and layout that a pattern captured."""
    layout = match[2].upper() if match[2] else None
    return Allocation(size, shape=match[1], layout=layout)


def _read_entry(size: int, text: str) -> Allocation:
    """Return the tensor that the text after one entry's header describes."""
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
        _with_shape(size, shape) if shape else Allocation(size),
        unpadded_bytes=find_size(folded, "unpadded size: SIZE"),
        operator=operator[1] if operator else None,
        label=label[1] if label else None,
        source_file=place[1] if place else None,
        source_line=int(place[2]) if place else None,
    )


def _read_shuffled_entry(size: int, following: str) -> Allocation:
    """Return a tensor with the first of the following shapes that has the right size.

    The very next line may belong to another core's copy of the report.
    """
    for match in pattern(_SHAPE_LINE).finditer(following):
        entry = _with_shape(size, match)
        if (shape := shape_of(entry)) and abs(shape.padded_bytes - size) <= 0.01 * size:
            return replace(entry, unpadded_bytes=shape.size_bytes)
    return Allocation(size)


def _read_headless_entry(text: str) -> tuple[Allocation, ...]:
    """Return the entry whose "Size" line was cut off, sized from its shape and layout."""
    match = pattern(_SHAPE_LINE).search(fold_case(text))
    if not match or not (shape := shape_of(_with_shape(0, match))):
        return ()
    return (_read_entry(shape.padded_bytes, text[match.start() :]),)
