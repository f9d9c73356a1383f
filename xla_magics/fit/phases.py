"""Size the graphs of a trace, phase by phase, and keep the verdict of the phase that needs most."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from xla_magics.base.figures import MIB
from xla_magics.fit.process_limits import NoAnswer
from xla_magics.fit.request import Request
from xla_magics.fit.result import Candidate, Phase
from xla_magics.fit.trace_records import OTHER_WORK, TRAINING, Capture, Graph

# Gives a candidate the verdict on one graph, by our estimate or by the compiler.
Sizer = Callable[[Candidate, Graph], Candidate]

_NEGLIGIBLE_BYTES = 16 * MIB


def with_phases(candidate: Candidate, capture: Capture, size: Sizer, request: Request) -> Candidate:
    """Return the candidate with the verdict of its worst phase, and a list of all its phases."""
    graphs_by_phase: dict[str, list[Graph]] = {}
    for graph in capture.graphs:
        graphs_by_phase.setdefault(graph.phase, []).append(graph)
    verdicts, failures = _size_phases(candidate, graphs_by_phase, size)
    asked_about = [
        each for name, each in verdicts.items() if name.startswith(TRAINING) == request.trains
    ]
    worst = max(asked_about or verdicts.values(), key=_severity)
    phases = []
    for name in graphs_by_phase:
        if name in verdicts:
            phases.append(Phase(name, verdicts[name].fits, verdicts[name].needed_bytes))
        elif name in failures:
            phases.append(Phase(name, fits=None, needed_bytes=None, problem=str(failures[name])))
    return replace(
        worst,
        within_margin=bool(worst.fits) and (worst.needed_bytes or 0) <= request.limit,
        is_final=all(each.is_final for each in verdicts.values()),
        unknown_operations=_unknown_operations_in(verdicts.values()),
        phases=tuple(phases),
    )


def _size_phases(
    candidate: Candidate, graphs_by_phase: dict[str, list[Graph]], size: Sizer
) -> tuple[dict[str, Candidate], dict[str, NoAnswer]]:
    """Return the verdict on each phase that has one, and the error of each that could not be sized.

    A phase that calls a model gets its figure, however small. Other work is sized afterwards, and
    only if it might need more.
    """
    model_phases = [name for name in graphs_by_phase if not name.startswith(OTHER_WORK)]
    other_phases = [name for name in graphs_by_phase if name.startswith(OTHER_WORK)]
    verdicts: dict[str, Candidate] = {}
    failures: dict[str, NoAnswer] = {}
    for name in model_phases + other_phases:
        rivals = [] if name in model_phases else list(verdicts.values())
        graphs = [graph for graph in graphs_by_phase[name] if not _cannot_exceed(graph, rivals)]
        if graphs:
            try:
                verdicts[name] = _worst_of(candidate, graphs, size)
            except NoAnswer as error:
                failures[name] = error
    # Without the training, or without any main phase, a verdict on the rest would be no answer.
    has_main_verdict = any(name in verdicts for name in model_phases or other_phases)
    for name, failure in failures.items():
        if name.startswith(TRAINING) or not has_main_verdict:
            raise failure
    return verdicts, failures


def _worst_of(candidate: Candidate, graphs: list[Graph], size: Sizer) -> Candidate:
    """Return the verdict on the graph that needs most. The largest are sized first."""
    judged: list[Candidate] = []
    for graph in sorted(graphs, key=lambda graph: -graph.unfused_bytes):
        if not _cannot_exceed(graph, judged):
            judged.append(size(candidate, graph))
    return replace(max(judged, key=_severity), unknown_operations=_unknown_operations_in(judged))


def _unknown_operations_in(judged: Iterable[Candidate]) -> tuple[str, ...]:
    return tuple(sorted({name for each in judged for name in each.unknown_operations}))


def _severity(candidate: Candidate) -> tuple[bool, int]:
    """Return a key that is greatest for a verdict that does not fit, and then for the most need."""
    return not candidate.fits, candidate.needed_bytes or 0


def _cannot_exceed(graph: Graph, rivals: list[Candidate]) -> bool:
    """Whether the graph would need no more than a rival, even at twice its unsharded estimate.

    That spares a small graph its compile or its partitioning.
    """
    if not rivals:
        return False
    at_most = 2 * graph.estimate.memory.total + graph.holdings.untouched
    return at_most < max(rival.needed_bytes or 0 for rival in rivals) + _NEGLIGIBLE_BYTES
