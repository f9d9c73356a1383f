"""From judged candidates to a diagnosis, the lines to paste, and what to keep in mind."""

from collections.abc import Iterator, Sequence

from xla_magics.advice import snippets
from xla_magics.advice.explain import diagnose
from xla_magics.base.figures import format_bytes, join_names
from xla_magics.diagnose.facts import CompiledCandidate, RunFacts
from xla_magics.diagnose.model import Diagnosis
from xla_magics.fit import search
from xla_magics.fit.confirmation import CLOSE
from xla_magics.fit.estimator import MAY_RECOMPUTE, may_be_recomputed
from xla_magics.fit.request import Request
from xla_magics.fit.result import Candidate, Recommendation
from xla_magics.fit.trace_records import AUTOCAST, Capture
from xla_magics.integrations.registry import FRAMEWORKS

_AUTOCAST_LINE = """\
with torch.autocast("xla", dtype=torch.bfloat16):
    ...  # the forward pass, but not backward()"""


def compiled_candidates(candidates: Sequence[Candidate]) -> tuple[CompiledCandidate, ...]:
    """Those that differ from the cell in nothing but batch and precision."""
    return tuple(
        CompiledCandidate(
            each.batch, each.precision, each.needed_bytes, each.within_margin, each.source
        )
        for each in candidates
        if each.batch and each.needed_bytes and each.values == candidates[0].values
        if each.fits == each.within_margin
        and not each.is_too_close  # a near miss is neither advice nor a failure
    )


def plan_for(tried: Sequence[Candidate], step: int, global_batch: int | None) -> Candidate | None:
    """The largest batch that fits, unless one nearly as large keeps the global batch."""
    fitting = [each for each in tried if each.within_margin and (each.batch or 0) % step == 0]
    best = max(fitting, key=lambda each: each.batch or 0, default=None)
    if best is None or ((best.global_batch or 0) > (global_batch or 0) and best.accumulation == 1):
        return best
    exact = [
        each
        for each in fitting
        if each.global_batch == global_batch and 2 * (each.batch or 0) >= (best.batch or 0)
    ]
    return max(exact, key=lambda each: each.batch or 0, default=best)


class Conclusions:
    def __init__(
        self, request: Request, capture: Capture, candidates: Sequence[Candidate], step: int
    ) -> None:
        """The cores can split only the batches that are multiples of `step`."""
        self._step = step
        self._request = request
        self._capture = capture
        self._candidates = candidates
        self._written = candidates[0]
        like = self._written.precision, self._written.values
        self._own = [each for each in candidates if (each.precision, each.values) == like]
        self.best_batch = search.best_of(self._own, step) if request.batch else None
        self.is_best_at_cap = bool(self.best_batch) and not search.first_failure(self._own, step)

    def diagnosis(self) -> Diagnosis | None:
        report, message = self._written.report, self._written.message
        return diagnose(report, message, facts=self._facts()) if report else None

    def recommendations(self) -> Iterator[Recommendation]:
        if self._request.batch is None:
            return
        own = plan_for(self._own, self._step, self._written.global_batch)
        if own is not None:
            yield self._recommend(own)
        other = [each for each in self._candidates if each.precision != self._written.precision]
        other = [each for each in other if each.values == self._written.values]
        halved = plan_for(other, self._step, self._written.global_batch)
        if halved is not None and (own is None or (halved.batch or 0) > (own.batch or 0)):
            yield self._recommend(halved)

    def notes(self) -> Iterator[str]:
        request, written = self._request, self._written
        split, capacity = written.split, request.target.capacity_bytes
        if written.report and written.source == "compiler" and written.compiles:
            yield "The step compiles, so on a TPU the error would come when it runs."
        if may_be_recomputed(written, capacity):
            yield MAY_RECOMPUTE
        if split and written.compiles and split.prefetched > 0.1 * capacity:
            yield (
                f"{split.prefetched_batches} prefetched batches take "
                f"{format_bytes(split.prefetched)}. "
                "`MpDeviceLoader(loader, device, device_prefetch_size=1)` keeps 2."
            )
        if request.batch is not None:
            yield from self._search_notes(request.batch.spelling)
        problems = {each.problem: each for each in reversed(self._candidates) if each.problem}
        for problem, candidate in problems.items():
            yield f"Not judged ({candidate.label}): {problem}"
        yield from self._capture.coverage

    def caveats(self) -> Iterator[str]:
        written = self._written
        if names := written.unknown_operations:
            yield (
                f"The estimate has no rule for {join_names(names)}. It counts the operands and "
                "the results, but no working memory."
            )
        if written.is_too_close and written.at_worst_bytes:
            yield (
                "If this estimate is as far under as our worst on record, the step needs "
                f"{format_bytes(written.at_worst_bytes)}."
                + " `--batch NAME` finds a batch with room."
                * (self._request.batch is None)
            )
        elif written.is_too_close:
            yield (
                f"The need is within {CLOSE:.0%} of the capacity, and only a finished compile "
                "could settle it. "
                + (
                    "Ask about this setting alone."
                    if self._candidates[1:] or self._request.batch
                    else "That took more host RAM than there is, or than `--max-ram` allows."
                )
            )
        if written.batch and written.batch % self._step:
            yield f"A batch of {written.batch} cannot be split evenly into {self._step} shards."
        for graph in self._capture.graphs:
            if graph.holdings.piled_up > 0.01 * self._request.target.capacity_bytes:
                yield (
                    f"Each pass of the {graph.phase} leaves tensors on the device. The need "
                    f"includes {format_bytes(graph.holdings.piled_up)} (estimate) for the passes "
                    "that were skipped. Move results to the host with `.cpu()`."
                )
        yield from self._capture.caveats

    def _search_notes(self, name: str) -> Iterator[str]:
        best = self.best_batch
        if best is None:
            least = min(self._own, key=lambda each: each.batch or 0)
            phase = least.worst_phase
            cause = f": the {phase.name} needs most" if phase and least.phases[1:] else ""
            yield (
                f"No batch down to {least.batch} fits with the margin in {least.precision}{cause}."
            )
        elif (failure := search.first_failure(self._own, self._step)) and failure.fits is None:
            yield f"A batch above {best} may fit too: {failure.batch} could not be judged."
        if self._capture.resized_loader:
            yield (
                "The DataLoader was built before the cell, and was resized for this search only. "
                f"After changing `{name}`, run the cell that builds it again."
            )

    def _recommend(self, plan: Candidate) -> Recommendation:
        assert self._request.batch and plan.batch and plan.accumulation and plan.needed_bytes
        written, name = self._written, self._request.batch.spelling
        need = format_bytes(plan.needed_bytes)
        text = f"{plan.precision}, batch {plan.batch} needs {need} ({plan.source})."
        lines = [f"{name} = {plan.batch}"]
        if plan.global_batch == written.global_batch:
            text += f" The global batch stays {plan.global_batch:,}."
        else:
            text += (
                f" The global batch goes from {written.global_batch:,} to {plan.global_batch:,}, "
                "so check the learning rate."
            )
        flags, plain = [], []
        steps, capture = plan.accumulation, self._capture
        if steps != capture.accumulation:
            if framework := FRAMEWORKS.get(capture.framework):
                keyword, settings = framework.accumulation_keyword, framework.settings_class
                lines.append(f"{keyword} = {steps}  # pass it to {settings}")
            elif capture.accumulation > self._request.flags.accumulate:
                lines.append(f"# and have your loop update once in {steps} batches")
            else:
                flags.append(f"--accumulate {steps}")
                plain += [snippets.accumulating_loop(steps, self._request.flags.spmd)] * (steps > 1)
            text += self._cost_of_accumulating(plan.needed_bytes)
        if plan.precision == AUTOCAST != written.precision:
            flags.append("--bf16")
            plain.append(_AUTOCAST_LINE)
        if flags:
            lines.append(f"# and after %%tpu_step: {' '.join(flags)}")
        return Recommendation(f"In {text}", "\n".join(lines), "\n\n".join(plain))

    def _cost_of_accumulating(self, needed: int) -> str:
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
        request, capture, split = self._request, self._capture, self._written.split
        phase, batch, shapes = self._written.worst_phase, self._written.batch, capture.input_shapes
        trains = phase is None or phase.trains
        if phase and not trains:  # it may have a batch of its own
            graphs = (graph for graph in capture.graphs if graph.phase == phase.name)
            shapes = max(graphs, key=lambda graph: graph.unfused_bytes).input_shapes
            batch = None if shapes and shapes[0][0] != batch else batch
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
            batch_step=self._step if request.batch else request.cores if request.flags.spmd else 1,
            iterations_in_graph=capture.iterations_in_graph if trains else 1,
            compiled=tuple(
                each
                for each in compiled_candidates(self._candidates)
                if each.batch % self._step == 0
            ),
        )
