"""Brings home what ordinary code is about to read, and refuses the code if some cannot come."""

import ast
from collections.abc import Callable, Collection, Iterator

from IPython.core.error import InputRejected

from xla_magics.errors import XlaMagicsError
from xla_magics.sharing.changes.change_scan import StaleReason
from xla_magics.sharing.changes.heap import Node, reach
from xla_magics.sharing.kernel.ordinary_reads import OrdinaryReads
from xla_magics.sharing.kernel.shared_state import SharedState
from xla_magics.sharing.kernel.stale import Outdated, find_outdated
from xla_magics.sharing.values.placeholders import Placeholder

# Asks the cores for names, and for their changes to objects. Returns why each name cannot come.
Surveyor = Callable[[Collection[str], Collection[Node]], dict[str, str]]


_LOCAL = "was assigned by the step, which cannot set a variable of the function that runs it"


class OutdatedError(XlaMagicsError, InputRejected):
    """Raised for code that would read an outdated value.

    As an `InputRejected`, it keeps IPython from running the cell.
    """


def bring_home(
    shared_state: SharedState,
    read: Callable[[], OrdinaryReads],
    survey: Surveyor,
    has_begun: bool = False,
) -> list[str]:
    """Bring home what some code reads, and return the warnings about what it only may read.

    It raises `OutdatedError` if the code would certainly read an outdated value. `read` finds the
    code's reads anew at each call. `has_begun` is for code that has just run a step, and goes on.
    """
    reading, refused = _fetch_all(shared_state, read, survey)
    opening = "This code stops after its step" if has_begun else "This cell was not run"
    warnings = [
        *_judge_names(shared_state, reading, refused, opening),
        *_judge_objects(shared_state, reading, opening),
    ]
    return list(dict.fromkeys(warnings))


def warnings_on_gradients(shared_state: SharedState, tree: ast.Module) -> Iterator[str]:
    """Yields a warning if a cell uses gradients that only the cores have computed."""
    if not any(holding.trained for holding in shared_state.holdings.values()):
        return
    run = (node for node in tree.body if not isinstance(node, ast.FunctionDef | ast.ClassDef))
    used = {getattr(part, "attr", None) for node in run for part in ast.walk(node)}
    if "backward" not in used and not used.isdisjoint(("grad", "zero_grad")):
        yield "Gradients stay on the cores: this cell neither sees nor clears theirs."


def _fetch_all(
    shared_state: SharedState, read: Callable[[], OrdinaryReads], survey: Surveyor
) -> tuple[OrdinaryReads, dict[str, str]]:
    """Fetch all that the code reads. Returns its final reads, and why some names cannot come."""
    heap = shared_state.heap
    asked: set[str | Node] = set()
    refused: dict[str, str] = {}
    while True:  # what comes home may have code that reads further names
        reading = read()
        read_names = dict.fromkeys(use.access.name for use in reading.uses)
        names = [name for name in read_names if shared_state.is_behind(name) and name not in asked]
        nodes = [node for node in heap.nodes_behind(reading.parts.values()) if node.is_shared]
        unchecked = [node for node in nodes if not node.is_checked and node not in asked]
        if not (names or unchecked):
            break
        asked.update(names, unchecked)
        local = {use.access.name for use in reading.uses if use.access.is_local}
        refused |= dict.fromkeys(local.intersection(names), _LOCAL)
        to_ask, held_back = shared_state.take_spares(name for name in names if name not in local)
        refused |= held_back
        if to_ask or unchecked:
            refused |= survey(to_ask, unchecked)
    for node in nodes:
        node.is_touched = True
    return reading, refused


def _judge_names(
    shared_state: SharedState, reading: OrdinaryReads, refused: dict[str, str], opening: str
) -> Iterator[str]:
    """Raise for a certain read of a `refused` name, and yield a warning for a possible one."""
    for use in reading.uses:
        name = use.access.name
        if name not in refused:
            continue
        if use.is_certain and name in shared_state.unset and not use.access.is_local:
            raise OutdatedError(f"{opening}, because {shared_state.unset.explain(name)}")
        if use.is_certain:
            raise OutdatedError(_refusal(opening, name, part=name, why=refused[name], theirs=name))
        if type(use.path.value) is not Placeholder:  # which refuses by itself
            yield _warning(name, part=name, why=refused[name], theirs=name)


def _judge_objects(
    shared_state: SharedState, reading: OrdinaryReads, opening: str
) -> Iterator[str]:
    """Raise for a stale part that the code needs, and yield a warning for any other."""
    for found in find_outdated(shared_state.heap, reading):
        theirs = _name_on_the_cores(shared_state, found)
        if found.is_error:
            raise OutdatedError(_refusal(opening, found.name, found.text, found.why.value, theirs))
        yield _warning(found.name, found.text, found.why.value, theirs)


def _name_on_the_cores(shared_state: SharedState, found: Outdated) -> str:
    """Returns the name to pull. The notebook may have given the same object another one."""
    names = [name for name, box in shared_state.bound.items() if found.node in reach([box])]
    return names[0] if names and found.name not in names else found.name


def _refusal(opening: str, name: str, part: str, why: str, theirs: str) -> str:
    """Returns the error's text. `part` is what is outdated, and `theirs` the cores' name."""
    lines = [
        f"{opening}, because the notebook's `{name}` is out of date: `{part}` {why}.",
        "To go on, do one of these:",
    ]
    if why == StaleReason.LOST.value:
        lines += [
            "- Run the step that makes it again, and read it before the cores restart.",
            "- To go on from the notebook's earlier value, use it in a `%%tpu_step`.",
        ]
    else:
        if why == StaleReason.DIFFERS.value:
            lines.append(
                "- To join the cores' predictions, call in the step: xla_magics.gather(own, loader)"
            )
        lines += [
            f"- For a list with every core's value, add to the step's first line: --out {theirs}",
            f"- For the first core's value, run: %tpu_pull {theirs}",
            "- To use each core's own, put `%%tpu_step` on this cell's first line.",
        ]
    return "\n".join([*lines, f"- To start anew, assign the name: {name} = ..."])


def _warning(name: str, part: str, why: str, theirs: str) -> str:
    advice = "" if why == StaleReason.LOST.value else f" Bring theirs here with: %tpu_pull {theirs}"
    return f"This cell reads the notebook's stale copy of `{name}`: `{part}` {why}.{advice}"
