"""Phase 1 of a step: restart the cores if need be, run `%%tpu_setup`, and plan what to send."""

from xla_magics.base.figures import join_names
from xla_magics.base.flags import RunFlags
from xla_magics.cluster.kernel.failures import describe_failure, describe_loss
from xla_magics.cluster.kernel.interrupts import counting_presses
from xla_magics.cluster.messages import Run
from xla_magics.errors import XlaMagicsError
from xla_magics.notebook.step.context import PreparedStep, StepContext
from xla_magics.notebook.step.result import StepError
from xla_magics.notebook.step.running import cleaning_up, supervise
from xla_magics.sharing.kernel.setup import Setup
from xla_magics.sharing.values.identity import is_code
from xla_magics.sharing.values.kinds import place_of
from xla_magics.sharing.values.random_state import RandomState
from xla_magics.source.cell import gather_sources


def prepare(step: StepContext) -> PreparedStep:
    """Leaves the cores either fit to run the cell or stopped, and returns what to send them."""
    shared_state = step.session.shared_state
    if note := _restart_if_needed(step):
        step.relay.note(note)
    are_cores_new = step.session.pool.layout is None
    setup = shared_state.setup
    if setup and setup is not shared_state.setup_on_cores:
        _run_setup_cell(step, setup)
    plan = shared_state.plan(step.names, step.given_names, step.local, step.cell.source)
    return PreparedStep(plan, are_cores_new, earlier_copies=shared_state.copies())


def _restart_if_needed(step: StepContext) -> str | None:
    """Stops the running cores if they cannot run this cell. Returns a note for the user."""
    pool, shared_state = step.session.pool, step.session.shared_state
    if step.options.fresh:
        lost = pool.close(rewinds=True)
        return describe_loss(lost) if lost else None

    if reason := pool.reason_to_restart(step.layout):
        if pool.layout != step.layout:
            _refuse_to_lose_training(step, reason, undo="Use the same flags as before")
        return f"{reason} {describe_loss(pool.stop_cores())}"

    old, new = shared_state.setup_on_cores, shared_state.setup
    if old and new and not (old is new or old.is_like(new)):
        reason = "The `%%tpu_setup` cell has changed."
        _refuse_to_lose_training(step, reason, undo="Run it as it was before")
        return f"{reason} {describe_loss(pool.stop_cores())}"

    change = pool.outdated() if pool.layout else None
    if not change:
        return None
    if shared_state.losable_names():
        return f"{change} They need --fresh to see that, which empties them."
    pool.close()
    return f"{change} They held nothing of their own, and were restarted."


def _refuse_to_lose_training(step: StepContext, reason: str, undo: str) -> None:
    """Raises if an avoidable restart would lose a trained object that the cell reads."""
    shared_state = step.session.shared_state
    holdings = shared_state.holdings
    needed = [
        name
        for name in shared_state.losable_names()
        if name in holdings and name in step.names.reads and holdings[name].trained
    ]
    if needed:
        raise XlaMagicsError(
            f"{reason} That needs a restart, and the trained {join_names(needed)} would be "
            f"lost. {undo}, or `%tpu_pull {needed[0]}` and add --fresh."
        )


def _run_setup_cell(step: StepContext, setup: Setup) -> None:
    """Runs the `%%tpu_setup` cell on the cores, as a run of its own. Raises if it fails there."""
    pool, shared_state, shell = step.session.pool, step.session.shared_state, step.session.shell
    sending = setup.plan(shared_state.heap, step.given_names)
    with counting_presses() as presses, cleaning_up(step.session, sending):
        if pool.layout is None:
            # The step is not planned yet, so preload the modules of all the notebook's code.
            values = list(shell.user_ns.values())
            modules = {place_of(value)[0] for value in values if is_code(value)}
            pool.start(step.layout, modules | sending.modules | step.names.imports, presses, print)
        for note in shared_state.notes_on_objects(sending):
            step.relay.note(note)
        run = Run(
            cell=setup.cell,
            stores=frozenset(),
            parcel=sending.parcel,
            sources=gather_sources(shell, setup.cell, sending.found.filenames),
            settings=setup.settings,
            random_state=RandomState.capture(),
            flags=RunFlags(),
        )
        outcome = supervise(step, run, presses, observe=lambda outcome: False)
        failure = describe_failure(outcome, step.options.timeout)
        if not failure:
            setup.record_run(shared_state.heap, sending)
            shared_state.setup_on_cores = setup
            return
    step.relay.close()
    pool.is_damaged = True  # the cores have run a part of the setup
    message = "The `%%tpu_setup` cell did not finish on the cores, so this one did not run."
    if lost := shared_state.losable_names():
        message += f" The next step restarts them: first pull {join_names(lost)} if needed."
    raise StepError(f"{message}\n{failure.message}", interrupted=outcome.stop_reason == "button")
