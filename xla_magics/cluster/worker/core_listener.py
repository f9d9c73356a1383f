"""Passes each event of the user's loop to the run on whose thread it happens."""

from typing import Any

import torch
from torch.optim import Optimizer

from xla_magics.cluster.worker.current import current_run
from xla_magics.training.observer import Listener, Run


class CoreListener(Listener):
    """The one listener of a core process. Outside a run, or off its thread, events just happen."""

    def batch(self, run: Run, batches: Any, source: Any) -> Any:
        core_run = current_run()
        return run() if core_run is None else core_run.take_batch(run, batches)

    def backward(self, run: Run, roots: list[torch.Tensor]) -> None:
        core_run = current_run()
        if core_run and any(getattr(root, "is_xla", False) for root in roots):
            core_run.before_backward()
        run()

    def before_update(self, optimizer: Optimizer) -> None:
        if core_run := current_run():
            core_run.before_update(optimizer)

    def after_update(self, optimizer: Optimizer) -> None:
        if core_run := current_run():
            core_run.after_update(optimizer)

    def sync(self, run: Run) -> None:
        if core_run := current_run():
            core_run.sync(run)
        else:
            run()


def run_step_closures(run: Run) -> Any:
    """Run torch_xla's step closures, which are the last part of a sync."""
    core_run = current_run()
    return run() if core_run is None else core_run.run_step_closures(run)
