"""Asks the idle cores for what an ordinary cell is about to read."""

import sys
from collections.abc import Collection

from xla_magics.cluster.kernel.failures import describe_loss
from xla_magics.cluster.kernel.interrupts import StopPresses, counting_presses
from xla_magics.cluster.kernel.pool import Pool
from xla_magics.cluster.messages import Settle, Survey
from xla_magics.sharing.changes.change_scan import StaleReason
from xla_magics.sharing.changes.heap import Node
from xla_magics.sharing.changes.offers import Place
from xla_magics.sharing.changes.shipment import Shipment
from xla_magics.sharing.kernel.shared_state import SharedState
from xla_magics.sharing.values.settings import Settings

_DAMAGED = "cannot be compared across the cores, since one of them has failed"


class _CoresGone(Exception):
    """A core has died, or the user would not wait for it."""


def survey(
    pool: Pool, shared_state: SharedState, names: Collection[str], nodes: Collection[Node]
) -> dict[str, str]:
    """Brings home these names and the changes to these objects. Returns why a name cannot come."""
    if pool.is_damaged or pool.layout is None:
        return dict.fromkeys(names, _DAMAGED)
    with pool.lock, counting_presses() as presses:
        try:
            refused = _exchange(pool, shared_state, names, nodes, presses)
        except _CoresGone as error:
            print(f"{error} {describe_loss(pool.stop_cores())}", file=sys.stderr, flush=True)
            refused = dict.fromkeys(names, StaleReason.LOST.value)
    if presses.count:
        raise KeyboardInterrupt
    return refused


def _exchange(
    pool: Pool,
    shared_state: SharedState,
    names: Collection[str],
    nodes: Collection[Node],
    presses: StopPresses,
) -> dict[str, str]:
    """Collects every core's offers, fetches what they agree on, and tells them what was taken."""
    sending = shared_state.plan_survey(names, nodes)
    try:
        notes = [*shared_state.notes_on_objects(sending)]
        answers = pool.ask_all(Survey([*names], sending.parcel, Settings.capture()), presses)
        if isinstance(answers, str):
            raise _CoresGone(answers)
        problems = [answer.value.problem for answer in answers if not answer.changes]
        if problems and problems[0]:
            return dict.fromkeys(names, f"cannot come home ({problems[0]})")
        sending.commit()
    finally:
        sending.scan.close()
    for note in notes:
        print(note, file=sys.stderr, flush=True)

    def fetch(accepted: list[Place]) -> Shipment | None:
        answer = pool.fetch(0, accepted, presses)
        if isinstance(answer, str):
            raise _CoresGone(answer)
        return answer.shipment

    changes = [answer.changes for answer in answers if answer.changes]
    accepted, refused = shared_state.record_survey(names, changes, fetch)
    assert pool.group
    pool.group.send(Settle(accepted))
    return refused
