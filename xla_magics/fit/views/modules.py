"""A model's many modules as a few rows."""

from collections import defaultdict
from collections.abc import Mapping

_LEAST_SHARE = 0.1
_LONGEST_NAME = 40


def group_modules(amounts: Mapping[str, float]) -> dict[str, list[str]]:
    """Each row's words and its modules. One that has little is counted with its parent."""
    least, groups = _LEAST_SHARE * sum(amounts.values()), {name: [name] for name in amounts}

    def total(group: str) -> float:
        return sum(amounts[name] for name in groups[group])

    for depth in range(max((name.count(".") for name in amounts), default=0), 0, -1):
        for small in [g for g in groups if g.count(".") == depth and total(g) < least]:
            groups.setdefault(small.rpartition(".")[0], []).extend(groups.pop(small))
    named = sorted((g for g in groups if g and total(g) >= least), key=total, reverse=True)
    rows = defaultdict[str, list[str]](list)
    for group in named:
        has_parts = any(other.startswith(f"{group}.") for other in groups)
        rows["the rest of " * has_parts + f"`{_shortened(group)}`"] += groups[group]
    if others := [name for group in groups if group not in named for name in groups[group]]:
        rows["elsewhere" if any(others) else "outside any module"] = others
    return rows


def _shortened(path: str) -> str:
    """Its end says the most."""
    if len(path) <= _LONGEST_NAME:
        return path
    end = path[-_LONGEST_NAME:]
    return "…" + (end.partition(".")[2] or end)
