"""Groups a model's many modules into the few rows that a table has room for."""

from collections import defaultdict
from collections.abc import Mapping

_LEAST_SHARE = 0.1  # of the total, for a module to get a row of its own
_LONGEST_NAME = 40


def group_modules(amounts: Mapping[str, float]) -> dict[str, list[str]]:
    """Return each row's label and the modules that it covers, given each module's bytes or time.

    A module that has little is counted with its parent. The largest row comes first, and a last
    one has all that is still too small.
    """
    least = _LEAST_SHARE * sum(amounts.values())
    groups = {name: [name] for name in amounts}

    def total(group: str) -> float:
        return sum(amounts[name] for name in groups[group])

    deepest = max((name.count(".") for name in amounts), default=0)
    for depth in range(deepest, 0, -1):
        small = [group for group in groups if group.count(".") == depth and total(group) < least]
        for group in small:
            parent = group.rpartition(".")[0]
            groups.setdefault(parent, []).extend(groups.pop(group))

    large = [group for group in groups if group and total(group) >= least]
    rows = defaultdict[str, list[str]](list)
    for group in sorted(large, key=total, reverse=True):
        label = f"`{_shortened(group)}`"
        if any(other.startswith(f"{group}.") for other in groups):
            label = f"the rest of {label}"
        rows[label] += groups[group]
    others = [name for group in groups if group not in large for name in groups[group]]
    if others:
        # Work outside any module has the empty name.
        rows["elsewhere" if any(others) else "outside any module"] = others
    return rows


def _shortened(path: str) -> str:
    """Return a module's path, cut at the front if it is long, since its end says the most."""
    if len(path) <= _LONGEST_NAME:
        return path
    end = path[-_LONGEST_NAME:]
    return "…" + (end.partition(".")[2] or end)
