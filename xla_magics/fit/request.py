"""What the user asks, checked against the notebook before any process starts."""

import ast
import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from xla_magics.base.figures import join_names
from xla_magics.base.hardware import attached_tpu
from xla_magics.base.targets import DEFAULT_TARGET, Target, find_target
from xla_magics.errors import XlaMagicsError
from xla_magics.protocol.jobs import Subject
from xla_magics.protocol.variables import Variable
from xla_magics.transfer.cell import Cell
from xla_magics.transfer.snapshot import Snapshot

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
    single_core: bool = False
    spmd: bool = False
    other_precision: bool = True

    @property
    def cores(self) -> int:
        return 1 if self.single_core else self.target.cores

    @property
    def limit(self) -> int:
        return round(self.target.capacity_bytes * (1 - self.margin))


def choose_target(name: str | None) -> Target:
    tpu = attached_tpu()
    return find_target(name or (tpu.name if tpu else DEFAULT_TARGET))


def make_subject(shell: Any, request: Request, core_only: Mapping[str, str]) -> Subject:
    """`core_only` gives the source of the cell that made each name that only the cores hold."""
    cell, _ = Cell.parse(request.source)
    tried = (trial.variable for trial in request.trials)
    variables = (*filter(None, [request.batch]), *tried)
    if len({(variable.root, variable.steps) for variable in variables}) < len(variables):
        raise XlaMagicsError("A variable can be given only once, to `--batch` or to one `--try`.")
    earlier = _earlier_sources(shell, request.source, core_only, [request.source])
    source = "\n".join([*earlier, request.source])
    for variable in variables:
        _check_exists(variable, shell.user_ns, ast.parse(source))
    # A variable that the cell does not read may still have sized a loader that it does.
    roots = [variable.root for variable in variables if variable.root in shell.user_ns]
    return Subject(
        snapshot=Snapshot.take(shell, "\n".join([*roots, source])),
        cell=cell,
        earlier_cells=tuple(Cell.parse(each)[0] for each in earlier),
        cores=request.cores,
        spmd=request.spmd,
        batch=request.batch,
        variables=variables,
    )


def _earlier_sources(
    shell: Any, source: str, core_only: Mapping[str, str], seen: list[str]
) -> list[str]:
    """The cells to replay first, each after those that it needs itself."""
    if not core_only:
        return []
    wanted = {*Snapshot.take(shell, source).missing, *Cell.parse(source)[1].reads}
    ordered = []
    for name, maker in core_only.items():
        if name in wanted and maker not in seen:
            seen.append(maker)
            ordered += [*_earlier_sources(shell, maker, core_only, seen), maker]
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
