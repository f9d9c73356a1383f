"""From judged candidates to a diagnosis, the lines to paste, and what to keep in mind."""

from collections.abc import Iterator, Sequence

from xla_magics.base.figures import format_bytes
from xla_magics.base.frameworks import FRAMEWORKS
from xla_magics.diagnose import CompiledCandidate, Diagnosis, RunFacts, snippets
from xla_magics.diagnose.diagnosis import diagnose
from xla_magics.fit import search
from xla_magics.fit.request import Request
from xla_magics.fit.result import Candidate, Recommendation
from xla_magics.protocol.graphs import AUTOCAST, Capture

_AUTOCAST_LINE = """\
with torch.autocast("xla", dtype=torch.bfloat16):
    ...  # the forward pass and the loss, but not backward()"""


def compiled_candidates(candidates: Sequence[Candidate]) -> tuple[CompiledCandidate, ...]:
    """Those that differ from the cell in nothing but batch and precision."""
    return tuple(
        CompiledCandidate(each.batch, each.precision, each.needed_bytes, each.within_margin)
        for each in candidates
        if each.batch and each.needed_bytes and each.values == candidates[0].values
        if each.fits == each.within_margin  # a near miss is neither advice nor a failure
    )


def plan_for(tried: Sequence[Candidate], global_batch: int | None) -> Candidate | None:
    """The largest batch that fits, unless one nearly as large keeps the global batch."""
    fitting = [each for each in tried if each.within_margin]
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
    def __init__(self, request: Request, capture: Capture, candidates: Sequence[Candidate]) -> None:
        self._request = request
        self._capture = capture
        self._candidates = candidates
        self._written = candidates[0]
        like = self._written.precision, self._written.values
        self._own = [each for each in candidates if (each.precision, each.values) == like]
        self.best_batch = search.best_of(self._own) if request.batch else None

    def diagnosis(self) -> Diagnosis | None:
        report, message = self._written.report, self._written.message
        return diagnose(report, message, facts=self._facts()) if report else None

    def recommendations(self) -> Iterator[Recommendation]:
        if self._request.batch is None:
            return
        own = plan_for(self._own, self._written.global_batch)
        if own is not None:
            yield self._recommend(own)
        other = [each for each in self._candidates if each.precision != self._written.precision]
        other = [each for each in other if each.values == self._written.values]
        halved = plan_for(other, self._written.global_batch)
        if halved is not None and (own is None or (halved.batch or 0) > (own.batch or 0)):
            yield self._recommend(halved)

    def notes(self) -> Iterator[str]:
        request, written = self._request, self._written
        split, capacity = written.split, request.target.capacity_bytes
        if split and not written.fits and written.compiles:
            yield "The step compiles, so on a TPU the error would come when it runs."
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
        if line := self._capture.stopped_at_line:
            yield (
                f"Only the first steps of the loop at cell line {line} were traced. What follows "
                "it, such as validation, was not: ask about that in a cell of its own."
            )

    def _search_notes(self, name: str) -> Iterator[str]:
        best = self.best_batch
        if best is None:
            smallest = min(each.batch or 0 for each in self._own)
            yield f"No batch down to {smallest} fits with the margin in {self._written.precision}."
        elif untried := search.open_batches(self._own):
            yield (
                f"The search ended after {search.MAX_COMPILES} compiles, so {untried[0]} may fit "
                f"too. To go on, set `{name}` to {best} and ask again."
            )
        if self._capture.resized_loader:
            yield (
                "The DataLoader was built before the cell, and was resized for this search only. "
                f"After changing `{name}`, run the cell that builds it again."
            )

    def _recommend(self, plan: Candidate) -> Recommendation:
        assert self._request.batch and plan.batch and plan.accumulation and plan.needed_bytes
        written, name = self._written, self._request.batch.spelling
        need = format_bytes(plan.needed_bytes)
        text = f"{plan.precision}, batch {plan.batch} needs {need} (compiler)."
        lines = [f"{name} = {plan.batch}"]
        if plan.global_batch == written.global_batch:
            text += f" The global batch stays {plan.global_batch:,}."
        else:
            text += (
                f" The global batch goes from {written.global_batch:,} to {plan.global_batch:,}, "
                "so check the learning rate."
            )
        loop = ""
        steps, framework = plan.accumulation, self._capture.framework
        if steps != self._capture.accumulation:
            if terms := FRAMEWORKS.get(framework):
                lines.append(f"{terms.accumulation} = {steps}  # pass it to {terms.settings}")
            else:
                lines.append(f"ACCUMULATE = {steps}  # batches per optimizer step")
            text += self._cost_of_accumulating(plan.needed_bytes)
            if framework == "torch_xla" and self._capture.accumulation == 1:
                loop = snippets.accumulating_loop(steps, self._request.spmd)
        if plan.precision == AUTOCAST != written.precision:
            lines.append(_AUTOCAST_LINE)
        return Recommendation(f"In {text}", "\n".join(lines), loop)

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
        return RunFacts(
            batch=self._written.batch,
            batch_name=request.batch.spelling if request.batch else None,
            world_size=request.cores,
            input_shapes=capture.input_shapes,
            parameter_bytes=split.weights if split else None,
            optimizer_bytes=split.optimizer if split else None,
            optimizer_name=capture.optimizer_name,
            precision=capture.precision,
            accumulation=capture.accumulation,
            has_batch_norm=capture.has_batch_norm,
            framework=capture.framework,
            spmd=request.spmd,
            iterations_in_graph=capture.iterations_in_graph,
            compiled=compiled_candidates(self._candidates),
        )
