"""What the user asks, checked against the notebook before any process starts."""

import ast
import difflib
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from xla_magics.base.figures import join_names
from xla_magics.base.flags import RunFlags
from xla_magics.base.hardware import attached_tpu
from xla_magics.base.targets import DEFAULT_TARGET, Target, find_target
from xla_magics.diagnose.facts import Spelling, respell
from xla_magics.errors import XlaMagicsError
from xla_magics.fit.trace_jobs import TraceSubject
from xla_magics.sharing.kernel.shared_state import SharedState
from xla_magics.sharing.kernel.snapshot import Snapshot
from xla_magics.sharing.values.placeholders import without_placeholders
from xla_magics.source.cell import Cell
from xla_magics.source.named_variable import Variable

DEFAULT_MARGIN = 0.05


@dataclass(frozen=True)
class Trial:
    """One ``--try NAME=a,b,c``."""

    variable: Variable
    values: tuple[Any, ...]

    @classmethod
    def parse(cls, text: str) -> "Trial":
        name, _, listed = text.partition("=")
        if not listed.strip(", "):
            raise XlaMagicsError(f"`--try {text}` lists no values. Write `--try SIZE=384,512`.")
        values = _literal(f"[{listed}]")
        if not isinstance(values, list):  # bare words, such as the names of models
            values = [_literal(word) for word in listed.split(",") if word]
        return cls(Variable.parse(name), tuple({repr(value): value for value in values}.values()))


@dataclass(frozen=True)
class Request:
    source: str
    target: Target
    batch: Variable | None = None
    trials: tuple[Trial, ...] = ()
    margin: float = DEFAULT_MARGIN
    flags: RunFlags = field(default_factory=RunFlags)
    other_precision: bool = True
    compiles: bool = True  # where libtpu is installed, to confirm the estimate
    finish: bool = False  # every compile, which also checks the on-chip memories
    times: bool = False
    trains: bool | None = None  # the need is then that of the training alone, or of the rest
    literals: Mapping[str, Spelling] = field(default_factory=dict)  # read from these variables

    @property
    def cores(self) -> int:
        return self.flags.cores or self.target.cores

    @property
    def replicas(self) -> int:
        """How many batches make one global batch."""
        return 1 if self.flags.spmd or self.flags.independent else self.cores

    @property
    def limit(self) -> int:
        return round(self.target.capacity_bytes * (1 - self.margin))


@dataclass(frozen=True)
class OnCores:
    """What the next `%%tpu_step` would find on the cores, and not in the notebook."""

    shared_state: SharedState
    makers: Mapping[str, str] = field(default_factory=dict)  # the source that assigned each name
    pull: Callable[[str], bytes | None] = lambda name: None  # a plain value, pickled


def choose_target(name: str | None) -> Target:
    tpu = attached_tpu()
    return find_target(name or (tpu.name if tpu else DEFAULT_TARGET))


def make_subject(shell: Any, request: Request, on_cores: OnCores) -> TraceSubject:
    cell, _ = Cell.parse(request.source)
    tried = (trial.variable for trial in request.trials)
    variables = (*filter(None, [request.batch]), *tried)
    if len({(variable.root, variable.steps) for variable in variables}) < len(variables):
        raise XlaMagicsError("A variable can be given only once, to `--batch` or to one `--try`.")
    # A variable that the cell does not read may still have sized a loader that it does.
    namespace = without_placeholders(shell.user_ns)
    known = {*namespace, *on_cores.makers}
    roots = [variable.root for variable in variables if variable.root in known]
    pulled = {name: pickle.dumps(each.value) for name, each in request.literals.items()}
    own = "\n".join([*roots, request.source])
    earlier = _earlier_sources(shell, own, on_cores, [request.source], pulled)
    source = "\n".join([*earlier, own])
    for variable in variables:
        if variable.root not in pulled:
            _check_exists(variable, namespace, ast.parse(source))
    snapshot = Snapshot.take(shell, source, on_cores.shared_state)
    snapshot.sources = tuple(replace(s, text=_named(s.text, request)) for s in snapshot.sources)
    return TraceSubject(
        snapshot=snapshot,
        cell=replace(cell, source=_named(cell.text, request).removeprefix("\n")),
        earlier_cells=tuple(Cell.parse(each)[0] for each in earlier),
        from_cores=pulled,
        cores=request.cores,
        flags=request.flags,
        batch=request.batch,
        variables=variables,
    )


def _named(text: str, request: Request) -> str:
    """With variables in place of the numbers that are to change."""
    lines = text.split("\n")
    for old, new in respell({each: name for name, each in request.literals.items()}).items():
        if lines[old.number - 1 : old.number] == [old.line]:
            lines[old.number - 1] = new
    return "\n".join(lines)


def _earlier_sources(
    shell: Any, source: str, on_cores: OnCores, seen: list[str], pulled: dict[str, bytes]
) -> list[str]:
    """The cells to replay first, each after those that it needs itself. Fills in `pulled`."""
    if not on_cores.makers:
        return []
    names = Cell.parse(source)[1]
    wanted = {*Snapshot.take(shell, source, on_cores.shared_state).reads, *names.reads}
    ordered = []
    for name, maker in on_cores.makers.items():
        if name not in wanted or name in pulled:
            continue
        if (value := on_cores.pull(name)) is not None:
            pulled[name] = value
        elif maker not in seen:
            seen.append(maker)
            ordered += [*_earlier_sources(shell, maker, on_cores, seen, pulled), maker]
    return ordered


def _check_exists(variable: Variable, namespace: Mapping[str, Any], tree: ast.Module) -> None:
    if variable.exists(namespace) or variable.is_assigned_in(tree):
        return
    stored = (node.id for node in ast.walk(tree) if isinstance(node, ast.Name))
    known = [*namespace, *stored]
    if variable.root in namespace and len(variable.steps) == 1:
        owner = namespace[variable.root]
        keys = [f"[{key!r}]" for key in owner] if isinstance(owner, Mapping) else []
        known = [variable.root + part for part in keys or [f".{name}" for name in dir(owner)]]
    by_lower_case = {name.lower(): name for name in known if name != variable.spelling}
    near = difflib.get_close_matches(variable.spelling.lower(), by_lower_case, n=2)
    hint = f" Nearest: {join_names(by_lower_case[name] for name in near)}." if near else ""
    raise XlaMagicsError(f"`{variable.spelling}` is not in the notebook or in the cell.{hint}")


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
