"""Turn judged candidates into a diagnosis, the lines to paste, and what to keep in mind."""

from collections.abc import Iterator, Sequence

from xla_magics.advice import snippets
from xla_magics.advice.explain import diagnose
from xla_magics.base.figures import format_bytes, join_names
from xla_magics.diagnose.facts import CompiledCandidate, RunFacts
from xla_magics.diagnose.model import Diagnosis
from xla_magics.fit import search
from xla_magics.fit.confirmation import EARLY_FIGURE_ERROR
from xla_magics.fit.estimator import MAY_RECOMPUTE, may_be_recomputed
from xla_magics.fit.request import Request
from xla_magics.fit.result import Candidate, Recommendation
from xla_magics.fit.trace_records import AUTOCAST, Capture
from xla_magics.integrations.registry import FRAMEWORKS

_AUTOCAST_LINE = """\
with torch.autocast("xla", dtype=torch.bfloat16):
    ...  # the forward pass, but not backward()"""

# The shares of a core's capacity above which these are worth a mention.
_NOTABLE_PREFETCH = 0.1
_NOTABLE_PILE = 0.01


def compiled_candidates(candidates: Sequence[Candidate]) -> tuple[CompiledCandidate, ...]:
    """Return the candidates that a diagnosis can build its advice on.

    They differ from the cell in nothing but batch and precision. A near miss is left out, since it
    is neither advice nor a failure.
    """
    usable = []
    for each in candidates:
        is_near_miss = each.fits != each.within_margin or each.is_too_close
        if is_near_miss or each.values != candidates[0].values:
            continue
        if each.batch and each.needed_bytes:
            usable.append(
                CompiledCandidate(
                    each.batch, each.precision, each.needed_bytes, each.within_margin, each.source
                )
            )
    return tuple(usable)


def _to_recommend(
    tried: Sequence[Candidate], batch_step: int, global_batch: int | None
) -> Candidate | None:
    """Return the largest batch that fits, or one of half that or more that keeps `global_batch`."""
    fitting = [
        each for each in tried if each.within_margin and search.batch_of(each) % batch_step == 0
    ]
    best = max(fitting, key=search.batch_of, default=None)
    if best is None:
        return None
    if (best.global_batch or 0) > (global_batch or 0) and best.accumulation == 1:
        return best  # there is room for more than the cell's own global batch
    exact = [
        each
        for each in fitting
        if each.global_batch == global_batch and 2 * search.batch_of(each) >= search.batch_of(best)
    ]
    return max(exact, key=search.batch_of, default=best)


class Conclusions:
    """Words what a fit's candidates show: the diagnosis, recommendations, notes and caveats."""

    def __init__(
        self, request: Request, capture: Capture, candidates: Sequence[Candidate], batch_step: int
    ) -> None:
        """`capture` and `candidates[0]` are those of the cell as written.

        The cores can split only the batches that are multiples of `batch_step`.
        """
        self._batch_step = batch_step
        self._request = request
        self._capture = capture
        self._candidates = candidates
        self._written = written = candidates[0]
        same_values = [each for each in candidates if each.values == written.values]
        self._own_precision = [each for each in same_values if each.precision == written.precision]
        self._other_precision = [
            each for each in same_values if each.precision != written.precision
        ]
        self._first_failure = search.first_failure(self._own_precision, batch_step)
        self.best_batch = search.best_of(self._own_precision, batch_step) if request.batch else None
        self.is_best_at_cap = bool(self.best_batch) and self._first_failure is None

    def diagnosis(self) -> Diagnosis | None:
        """Return the diagnosis of the cell as written, if it runs out of memory."""
        report = self._written.report
        if not report:
            return None
        return diagnose(report, self._written.message, facts=self._facts())

    def recommendations(self) -> Iterator[Recommendation]:
        """Yield a search's best batch in the cell's precision, then with autocast if larger."""
        if self._request.batch is None:
            return
        global_batch = self._written.global_batch
        own = _to_recommend(self._own_precision, self._batch_step, global_batch)
        if own is not None:
            yield self._recommend(own)
        other = _to_recommend(self._other_precision, self._batch_step, global_batch)
        if other is not None and (own is None or search.batch_of(other) > search.batch_of(own)):
            yield self._recommend(other)

    def notes(self) -> Iterator[str]:
        """Yield the background to the verdict and the search, and how much was traced."""
        request, written = self._request, self._written
        split = written.split
        capacity = request.target.capacity_bytes
        if written.report and written.source == "compiler" and written.compiles:
            yield "The step compiles, so on a TPU the error would come when it runs."
        if may_be_recomputed(written, capacity):
            yield MAY_RECOMPUTE
        if split and written.compiles and split.prefetched > _NOTABLE_PREFETCH * capacity:
            yield (
                f"{split.prefetched_batches} prefetched batches take "
                f"{format_bytes(split.prefetched)}. "
                "`MpDeviceLoader(loader, device, device_prefetch_size=1)` keeps 2."
            )
        if request.batch is not None:
            yield from self._search_notes(request.batch.spelling)
        # Each problem is told once, with the first candidate that had it.
        problems = {each.problem: each for each in reversed(self._candidates) if each.problem}
        for problem, candidate in problems.items():
            yield f"Not judged ({candidate.label}): {problem}"
        yield from self._capture.coverage

    def caveats(self) -> Iterator[str]:
        """Yield the ways in which a real run may differ from what was judged."""
        written = self._written
        if names := written.unknown_operations:
            yield (
                f"The estimate has no rule for {join_names(names)}. It counts the operands and "
                "the results, but no working memory."
            )
        if written.is_too_close:
            yield self._why_too_close()
        if written.batch and written.batch % self._batch_step:
            yield (
                f"A batch of {written.batch} cannot be split evenly into {self._batch_step} shards."
            )
        for graph in self._capture.graphs:
            if graph.holdings.piled_up > _NOTABLE_PILE * self._request.target.capacity_bytes:
                yield (
                    f"Each pass of the {graph.phase} leaves tensors on the device. The need "
                    f"includes {format_bytes(graph.holdings.piled_up)} (estimate) for the passes "
                    "that were skipped. Move results to the host with `.cpu()`."
                )
        yield from self._capture.caveats

    def _why_too_close(self) -> str:
        if at_worst := self._written.at_worst_bytes:  # only an estimate has this
            text = (
                "If this estimate is as far under as our worst on record, the step needs "
                f"{format_bytes(at_worst)}."
            )
            if self._request.batch is None:
                text += " `--batch NAME` finds a batch with room."
            return text
        text = (
            f"The need is within {EARLY_FIGURE_ERROR:.0%} of the capacity, and only a finished "
            "compile could settle it."
        )
        if len(self._candidates) > 1 or self._request.batch:
            return f"{text} Ask about this setting alone."
        return f"{text} That took more host RAM than there is, or than `--max-ram` allows."

    def _search_notes(self, batch_name: str) -> Iterator[str]:
        best, failure = self.best_batch, self._first_failure
        if best is None:
            least = min(self._own_precision, key=search.batch_of)
            phase = least.worst_phase
            cause = f": the {phase.name} needs most" if phase and len(least.phases) > 1 else ""
            yield (
                f"No batch down to {least.batch} fits with the margin in {least.precision}{cause}."
            )
        elif failure and failure.fits is None:
            yield f"A batch above {best} may fit too: {failure.batch} could not be judged."
        if self._capture.resized_loader:
            yield (
                "The DataLoader was built before the cell, and was resized for this search only. "
                f"After changing `{batch_name}`, run the cell that builds it again."
            )

    def _recommend(self, chosen: Candidate) -> Recommendation:
        """Word a candidate as advice, with the lines and the flags that make the cell like it."""
        request, written, capture = self._request, self._written, self._capture
        assert request.batch and chosen.batch and chosen.accumulation and chosen.needed_bytes
        need = format_bytes(chosen.needed_bytes)
        text = f"In {chosen.precision}, batch {chosen.batch} needs {need} ({chosen.source})."
        if chosen.global_batch == written.global_batch:
            text += f" The global batch stays {chosen.global_batch:,}."
        else:
            text += (
                f" The global batch goes from {written.global_batch:,} to "
                f"{chosen.global_batch:,}, so check the learning rate."
            )
        lines = [f"{request.batch.spelling} = {chosen.batch}"]
        flags = []
        flags_as_code = []
        steps = chosen.accumulation
        if steps != capture.accumulation:
            if framework := FRAMEWORKS.get(capture.framework):
                keyword, settings = framework.accumulation_keyword, framework.settings_class
                lines.append(f"{keyword} = {steps}  # pass it to {settings}")
            elif capture.accumulation > request.flags.accumulate:  # the loop accumulates by itself
                lines.append(f"# and have your loop update once in {steps} batches")
            else:
                flags.append(f"--accumulate {steps}")
                if steps > 1:
                    flags_as_code.append(snippets.accumulating_loop(steps, request.flags.spmd))
            text += self._cost_of_accumulating(chosen.needed_bytes)
        if chosen.precision == AUTOCAST and written.precision != AUTOCAST:
            flags.append("--bf16")
            flags_as_code.append(_AUTOCAST_LINE)
        if flags:
            lines.append(f"# and after %%tpu_step: {' '.join(flags)}")
        return Recommendation(text, code="\n".join(lines), loop="\n\n".join(flags_as_code))

    def _cost_of_accumulating(self, needed: int) -> str:
        """Return the warnings that go with advice to accumulate, each after a space."""
        gradients = max(graph.holdings.trainable for graph in self._capture.graphs)
        capacity = self._request.target.capacity_bytes
        text = ""
        if self._capture.accumulation == 1 and needed + gradients > capacity:
            text = (
                f" Accumulating can add {format_bytes(gradients)} of gradients (estimate), "
                "which would not fit: ask again once the loop accumulates."
            )
        if self._capture.has_batch_norm:
            text += " Batch normalisation will see only the smaller batch."
        return text

    def _facts(self) -> RunFacts:
        """Describe the phase that needs most as a real run would be described to `diagnose`."""
        request, capture = self._request, self._capture
        split = self._written.split
        phase = self._written.worst_phase
        batch = self._written.batch
        shapes = capture.input_shapes
        trains = phase is None or phase.trains
        if phase and not trains:
            graphs = (graph for graph in capture.graphs if graph.phase == phase.name)
            shapes = max(graphs, key=lambda graph: graph.unfused_bytes).input_shapes
            if shapes and shapes[0][0] != batch:
                batch = None  # this phase has a batch of its own, whose variable we do not know
        if request.batch:
            batch_step = self._batch_step
        else:
            batch_step = request.cores if request.flags.spmd else 1
        return RunFacts(
            batch=batch,
            batch_name=request.batch.spelling if request.batch and batch else None,
            trains=trains,
            world_size=1 if request.flags.independent else request.cores,
            input_shapes=shapes,
            parameter_bytes=split.weights if split else None,
            optimizer_bytes=split.optimizer if split else None,
            optimizer_name=capture.optimizer_name,
            precision=capture.precision,
            accumulation=capture.accumulation,
            has_batch_norm=capture.has_batch_norm,
            framework=capture.framework,
            spmd=request.flags.spmd,
            batch_step=batch_step,
            iterations_in_graph=capture.iterations_in_graph if trains else 1,
            compiled=tuple(
                each
                for each in compiled_candidates(self._candidates)
                if each.batch % self._batch_step == 0
            ),
        )
