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
    """Code that would read an outdated value. IPython does not run a cell that raises this kind."""


def bring_home(
    shared_state: SharedState,
    read: Callable[[], OrdinaryReads],
    survey: Surveyor,
    has_begun: bool = False,
) -> list[str]:
    """Returns the warnings. `has_begun` is for code that has just run a step, and goes on."""
    heap, asked, refused = shared_state.heap, set[str | Node](), dict[str, str]()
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
        to_ask, held_back = shared_state.take_at_once(name for name in names if name not in local)
        refused |= held_back | (survey(to_ask, unchecked) if to_ask or unchecked else {})
    for node in nodes:
        node.is_touched = True

    opening = "This code stops after its step" if has_begun else "This cell was not run"
    warnings = []
    for use in (use for use in reading.uses if use.access.name in refused):
        name = use.access.name
        if use.is_certain and name in shared_state.unset and not use.access.is_local:
            raise OutdatedError(f"{opening}, because {shared_state.unset.explain(name)}")
        if use.is_certain:
            raise OutdatedError(_refusal(opening, name, name, refused[name], name))
        if type(use.path.value) is not Placeholder:  # which refuses by itself
            warnings.append(_warning(name, name, refused[name], name))
    for found in find_outdated(heap, reading):
        details = found.name, found.text, found.why.value, _name_on_the_cores(shared_state, found)
        if found.is_error:
            raise OutdatedError(_refusal(opening, *details))
        warnings.append(_warning(*details))
    return [*dict.fromkeys(warnings)]


def warnings_on_gradients(shared_state: SharedState, tree: ast.Module) -> Iterator[str]:
    if not any(holding.trained for holding in shared_state.holdings.values()):
        return
    run = (node for node in tree.body if not isinstance(node, ast.FunctionDef | ast.ClassDef))
    used = {getattr(part, "attr", None) for node in run for part in ast.walk(node)}
    if "backward" not in used and not used.isdisjoint(("grad", "zero_grad")):
        yield "Gradients stay on the cores: this cell neither sees nor clears theirs."


def _name_on_the_cores(shared_state: SharedState, found: Outdated) -> str:
    """The one to pull. The notebook may have given the same object a further name."""
    names = [name for name, box in shared_state.bound.items() if found.node in reach([box])]
    return names[0] if names and found.name not in names else found.name


def _refusal(opening: str, name: str, part: str, why: str, theirs: str) -> str:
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
