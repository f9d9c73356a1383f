"""What a run knows that its error message does not."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from xla_magics.base.figures import Source
from xla_magics.base.flags import RunFlags
from xla_magics.integrations.interface import Framework
from xla_magics.integrations.registry import FRAMEWORKS


@dataclass(frozen=True)
class CompiledCandidate:
    """A batch and a precision that ``%tpu_fit`` judged for the same cell."""

    batch: int
    precision: str
    needed_bytes: int
    fits: bool
    source: Source = "compiler"


@dataclass(frozen=True)
class Spelling:
    """The place where the user's code sets a number: a variable, or else a literal in one line."""

    value: int
    name: str | None  # of the variable, if there is one
    line: str  # the code to paste, before the new number is put in
    spans: tuple[tuple[int, int], ...]  # the parts of `line` that the new number replaces
    remark: str  # the comment that says where to paste it
    number: int = 0  # the line's number in its cell, or 0 if it is not quoted from one
    form: str = "{}"  # how the new number is written into a span
    rebuilds: tuple[str, ...] = ()  # the notebook's statements that made loaders with it

    def set_to(self, value: int) -> str:
        """Return the code that the user pastes to give the number this value."""
        return lines_to_paste({self: value})


def respell(changes: Mapping[Spelling, object]) -> dict[Spelling, str]:
    """Return the user's lines with these new values in them.

    Two numbers may share a line, which is then returned once, under the first of its spellings.
    """
    by_line: dict[tuple[int, str], list[Spelling]] = {}
    for spelling in changes:
        by_line.setdefault((spelling.number, spelling.line), []).append(spelling)
    new_lines = {}
    for (_, line), group in by_line.items():
        edits = ((span, each.form.format(changes[each])) for each in group for span in each.spans)
        for (start, end), text in sorted(edits, reverse=True):  # so that earlier spans stay valid
            line = line[:start] + text + line[end:]
        new_lines[group[0]] = line
    return new_lines


def lines_to_paste(changes: Mapping[Spelling, int]) -> str:
    """Return the code that makes these changes, then rebuilds the loaders that they affect."""
    lines = [f"{line.strip()}  # {each.remark}" for each, line in respell(changes).items()]
    return "\n".join([*lines, *(text for each in changes for text in each.rebuilds)])


@dataclass(frozen=True)
class SizedChange:
    """What a trace found the step to need after one change."""

    needed_bytes: int
    fits: bool
    helps: bool  # it fits, or saves enough to be worth making beside another change
    value: int = 0  # the new batch or size
    code: str = ""  # what the trace ran to make the change
    accumulates: bool = False  # the flag, or the cell's own setting, keeps the global batch


@dataclass(frozen=True)
class SizedAdvice:
    """The changes that were sized by tracing the step with each of them.

    If no batch fits, all changes but `gradients` were traced with the smallest batch.
    """

    is_scaled: bool  # whether the figures are scaled to the chip's own, for the step that failed
    changes: dict[str, SizedChange] = field(default_factory=dict)  # by action
    remarks: tuple[str, ...] = ()


@dataclass(frozen=True)
class RunFacts:
    """What is known of the run that failed.

    Every field is optional. Sizes and the batch are per core.
    """

    batch: int | None = None
    batch_name: str | None = None  # as the user spells it: BATCH, CFG.batch_size
    world_size: int | None = None
    failed_ranks: tuple[int, ...] = ()
    step: int | None = None  # counted from 1
    cell_line: int | None = None
    input_shapes: tuple[tuple[int, ...], ...] = ()
    parameter_bytes: int | None = None
    optimizer_bytes: int | None = None
    optimizer_name: str | None = None  # its class: AdamW
    precision: str | None = None  # "float32", "bfloat16 autocast" or "bfloat16"
    accumulation: int | None = None  # micro-batches per optimizer step
    has_batch_norm: bool | None = None
    framework: Framework | None = None
    spmd: bool = False  # one program over all cores, whose batch is the global one
    iterations_in_graph: int | None = None  # forward passes traced since the last step boundary
    loader_workers: int | None = None
    memory_by_step: tuple[tuple[int, int], ...] = ()  # (step of this cell, device bytes in use)
    memory_source: Source | None = None
    host_used_bytes: int | None = None
    host_limit_bytes: int | None = None
    killed_for_memory: bool | None = None  # whether the system's count of OOM kills rose
    restarted: bool = False
    lost_names: tuple[str, ...] = ()
    compiled: tuple[CompiledCandidate, ...] = ()
    batch_step: int = 1  # the cores can split only a batch that is a multiple of this
    trains: bool = True  # the step that failed has a backward pass
    batch_spelling: Spelling | None = None
    size_spelling: Spelling | None = None  # of the images' side, or the sequences' length
    names: frozenset[str] | None = None  # all that the notebook and the cell have
    step_line: str | None = None  # the flags of the `%%tpu_step` that failed, as they were typed
    accumulation_spelling: Spelling | None = None
    sized: SizedAdvice | None = None
    resumed_steps: int = 0  # the steps that a `Checkpoint` restored; `step` includes them
    flags: RunFlags = field(default_factory=RunFlags)  # what `step_line` was parsed as

    @property
    def accumulates_by_flag(self) -> bool:
        """Whether `--accumulate` does the accumulating, and not the user's own code."""
        return self.flags.accumulate > 1

    @property
    def accumulation_setting(self) -> Spelling | None:
        """The user's own setting for accumulation, if that is what the advice should change."""
        spelling = self.accumulation_spelling
        if not spelling or self.accumulates_by_flag:
            return None
        # A variable may be named for accumulation, and never be used.
        if self.accumulation not in (None, spelling.value):
            return None
        # At 1, a plain loop is better served by `--accumulate`.
        return spelling if spelling.value > 1 or self.framework in FRAMEWORKS else None
