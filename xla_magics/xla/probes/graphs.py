"""Hands a run's new graphs to the kernel, which sizes them for a TPU."""

from collections import Counter
from collections.abc import Callable, Hashable

import torch
import torch_xla.experimental
from torch.utils.hooks import RemovableHandle
from torch_xla import _XLAC

from xla_magics.base.debug_log import log_suppressed
from xla_magics.xla import boundary
from xla_magics.xla.graph_records import Holdings, NoGraph, TracedGraph
from xla_magics.xla.memory import MemoryMeter, live_tensors
from xla_magics.xla.probes import counters

_MOST_GRAPHS = 20
_MOST_SCANS = 3 * _MOST_GRAPHS
_SCANS_OF_EACH_KIND = 2  # the first step makes the optimizer's state
_SPLIT = "a CPU fallback split a step"


class GraphProbe:
    """Captures each new graph before it is launched.

    Finding the pending tensors is too slow for every step, so it scans only where one may be new.
    """

    def __init__(
        self,
        meter: MemoryMeter,
        describe: Callable[[bytes, list[int], Holdings], TracedGraph],
        send: Callable[[TracedGraph | NoGraph], None],
    ) -> None:
        self._meter = meter
        self._describe = describe
        self._send = send
        self._scans = Counter[Hashable]()  # by the kind of graph
        self._seen: set[bytes] = set()  # the hashes of the graphs that were sent
        self._gaps: set[NoGraph] = set()  # that were reported
        self._has_given_up = False
        self._hook: RemovableHandle | None = None
        self._compiles = counters.compiles()
        self._dynamo_runs = counters.dynamo_runs()
        self._reads = counters.reads()
        self._fallbacks = counters.fallbacks()

    def before_sync(self, kind: Hashable, calls_a_model: bool, trains: bool) -> None:
        """Capture the step's graph if it may be new.

        Graphs of one `kind` are taken to be equal, unless something has just been compiled.
        """
        if self._has_given_up:
            return
        if self._has_fallen_back() and (calls_a_model or trains):
            self._report(NoGraph(_SPLIT, is_partial=not trains))
        elif self._is_due(kind):
            self._scan()

    def before_inference(self, model: torch.nn.Module, kind: Hashable) -> None:
        """Capture the graph as soon as this call of a model returns, if it may be new.

        A read of its result will launch the graph, and leave nothing for the sync.
        """
        if self._hook is None and not self._has_given_up and self._is_due(kind):
            fallbacks = counters.fallbacks()

            def after_call(module: torch.nn.Module, *_: object) -> None:
                if not torch.compiler.is_compiling() and module is model:
                    self.close()
                    if counters.fallbacks() == fallbacks:
                        self._scan()
                    else:
                        self._report(NoGraph(_SPLIT))

            self._hook = torch.nn.modules.module.register_module_forward_hook(after_call)

    def close(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def _is_due(self, kind: Hashable) -> bool:
        """Whether to scan for a graph of this kind. If so, the scan is counted."""
        compiles, self._compiles = self._compiles, counters.compiles()
        is_due = self._scans[kind] < _SCANS_OF_EACH_KIND or compiles != self._compiles
        if is_due:
            self._scans[kind] += 1
        return is_due

    def _has_fallen_back(self) -> bool:
        """Whether an operator has fallen back on the CPU since the last call."""
        reads, self._reads = self._reads, counters.reads()
        if reads == self._reads:  # a fallback is a read too, and this counter is the cheaper one
            return False
        fallbacks, self._fallbacks = self._fallbacks, counters.fallbacks()
        return fallbacks != self._fallbacks

    def _scan(self) -> None:
        if torch_xla.experimental.is_eager_mode() or counters.dynamo_runs() != self._dynamo_runs:
            self._give_up("eager mode and torch.compile hide the step's graph")
        elif len(self._seen) >= _MOST_GRAPHS or self._scans.total() > _MOST_SCANS:
            self._give_up(f"it covers only the first {len(self._seen)} graphs", is_partial=True)
        elif any(_XLAC._check_device_tensor_need_materialization(str(self._meter.device))):
            self._meter.wait_for_device()
            try:
                self._capture()
            except Exception:  # if the step is at fault, its sync is about to say so
                log_suppressed("capturing a step's graph")
                self._give_up("the step's graph could not be read")

    def _capture(self) -> None:
        mine = [t for t in live_tensors(with_gradients=False) if t.device == self._meter.device]
        live, hidden_bytes = boundary.without_touching(mine)
        found = boundary.inspect_boundary(live)
        if not found.results:
            return
        key = _XLAC._get_graph_hash(found.results)
        if key not in self._seen:
            self._seen.add(key)
            traced = _XLAC._get_xla_tensors_hlo_proto(found.results)
            holdings = Holdings(untouched=found.untouched_bytes + hidden_bytes)
            self._send(self._describe(traced, found.donors, holdings))

    def _give_up(self, why: str, is_partial: bool = False) -> None:
        self._has_given_up = True
        self._report(NoGraph(why, is_partial))

    def _report(self, gap: NoGraph) -> None:
        if gap not in self._gaps:
            self._gaps.add(gap)
            self._send(gap)
