"""What the phases of a step share: its settings, and the plan that the first of them makes."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from xla_magics.base import hardware
from xla_magics.base.targets import DEFAULT_TARGET, TARGETS, find_target
from xla_magics.cluster.kernel.relay import Relay
from xla_magics.errors import XlaMagicsError
from xla_magics.notebook.session import Options, Session
from xla_magics.notebook.step.checks import check_out_name
from xla_magics.sharing.changes.following import GIVEN
from xla_magics.sharing.kernel.shared_state import Plan
from xla_magics.source.cell import Cell
from xla_magics.source.names import FirstRead
from xla_magics.watch.findings import WOULD_NOT_FIT


class StepContext:
    """A step's cell, its options, the cores that it needs and the relay that shows its output.

    Making one touches no core, and raises if the cell cannot run as it was asked to.
    """

    def __init__(
        self, session: Session, source: str, options: Options, local: Mapping[str, Any]
    ) -> None:
        self.session = session
        self.options = options
        self.local = local  # the variables of the function that runs the cell
        self.cell, self.names = Cell.parse(source)

        running_layout = session.pool.layout
        tpu = running_layout.tpu if running_layout else hardware.attached_tpu()
        if options.tpu_only and tpu is None:
            fix = hardware.how_to_get_a_tpu()
            raise XlaMagicsError(f"No TPU here, and --tpu-only forbids a rehearsal.{fix}")
        self.layout = hardware.choose_layout(
            tpu, options.flags.cores, options.flags.spmd, options.line
        )
        if running_layout and options.has_no_time:
            # The cores will only unset the cell's results, which is not worth a restart.
            self.layout = running_layout
            self.options = dataclasses.replace(options, fresh=False)

        # The TPU for which the cell's graphs are sized, and whether the user is told if they fit.
        asked_target = find_target(options.tpu or DEFAULT_TARGET)
        self.target = TARGETS.get(tpu.name, asked_target) if tpu else asked_target
        self.reports_forecast = tpu is None and WOULD_NOT_FIT not in options.ignore

        # The names that each core defines for the cell, such as `device` and `rank`.
        self.given_names = GIVEN | {"mesh"} if options.flags.spmd else GIVEN
        self.relay = Relay(
            options.show_all or options.flags.independent,
            updates_in_place=hasattr(session.shell, "kernel"),
            after_clear=self.show_watch,
        )
        self._check_out_names()

    def show_watch(self) -> None:
        """Shows `%hbm_watch` under the cell, if `--watch` asks for it."""
        if self.options.watch:
            self.session.shell.run_line_magic("hbm_watch", "")

    def _check_out_names(self) -> None:
        shared_state, names = self.session.shared_state, self.names
        on_cores = {*shared_state.holdings, *self.given_names}
        for name in self.options.out:
            if shared_state.spare_of(name) and name not in names.stores:
                # It was rescued from cores that have gone. As a read, it is sent to the new ones.
                names.reads.setdefault(name, FirstRead(1, frozenset()))
            else:
                notebook = {**self.session.shell.user_ns, **self.local}
                check_out_name(name, self.cell, names, notebook, on_cores)


@dataclasses.dataclass(frozen=True)
class PreparedStep:
    """What a step is to send to the cores, and how things stood before it ran."""

    plan: Plan
    are_cores_new: bool
    earlier_copies: Collection[str]  # the names that held a copy from `--out` or `%tpu_pull`
