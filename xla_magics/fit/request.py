"""What the user asks of `%%tpu_fit`."""

import ast
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from xla_magics.base.flags import RunFlags
from xla_magics.base.hardware import attached_tpu
from xla_magics.base.targets import DEFAULT_TARGET, Target, find_target
from xla_magics.diagnose.facts import Spelling
from xla_magics.errors import XlaMagicsError
from xla_magics.sharing.kernel.shared_state import SharedState
from xla_magics.source.named_variable import Variable

DEFAULT_MARGIN = 0.05


@dataclass(frozen=True)
class Trial:
    """A variable and the values to compare for it, from one ``--try NAME=a,b,c``."""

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
        distinct = {repr(value): value for value in values}  # a value may be unhashable
        return cls(Variable.parse(name), tuple(distinct.values()))


@dataclass(frozen=True)
class Request:
    """One question for the fit: a cell, the TPU to judge it for, and what to vary."""

    source: str  # the cell's code
    target: Target
    batch: Variable | None = None  # the variable whose largest fitting value is searched for
    trials: tuple[Trial, ...] = ()
    margin: float = DEFAULT_MARGIN  # the share of a core that a recommended batch leaves free
    flags: RunFlags = field(default_factory=RunFlags)
    other_precision: bool = True  # search with autocast too
    compiles: bool = True  # have the compiler confirm the estimate, where libtpu is installed
    finish: bool = False  # finish every compile, which also checks the on-chip memories
    times: bool = False  # forecast the time of a step
    # True asks for the need of the training alone, False for that of the rest, and None for all.
    trains: bool | None = None
    # Numbers in the user's code that are to vary, by the name of the variable that replaces each.
    literals: Mapping[str, Spelling] = field(default_factory=dict)

    @property
    def cores(self) -> int:
        return self.flags.cores or self.target.cores

    @property
    def replicas(self) -> int:
        """How many batches make one global batch."""
        return 1 if self.flags.spmd or self.flags.independent else self.cores

    @property
    def limit(self) -> int:
        """The most bytes that a recommended setting may need: the capacity less the margin."""
        return round(self.target.capacity_bytes * (1 - self.margin))


@dataclass(frozen=True)
class OnCores:
    """What the next `%%tpu_step` would find on the cores, and not in the notebook."""

    shared_state: SharedState
    makers: Mapping[str, str] = field(default_factory=dict)  # the source that assigned each name
    pull: Callable[[str], bytes | None] = lambda name: None  # a plain value, pickled


def choose_target(name: str | None) -> Target:
    """Return the TPU with this name, or else the one that is attached, or else the default."""
    tpu = attached_tpu()
    return find_target(name or (tpu.name if tpu else DEFAULT_TARGET))


def _literal(text: str) -> Any:
    """Return the value of a Python literal, or the text itself if it is none."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
