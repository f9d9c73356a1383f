"""Any mix of edits, steps, pulls and crashes shows the values that a plain namespace shows."""

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from in_process import Notebook, new_namespace

SETUP = """
class CFG:
    rate = 1
    model = nn.Linear(2, 2)
def make_counter(log):
    count = 0
    def tick(by):
        nonlocal count
        count += by
        log.append(count)
    return tick
def train(model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(4.0).view(2, 2)).sin().sum().backward()
    optimizer.step()
def show(value):
    if isinstance(value, (nn.Module, torch.optim.Optimizer)):
        return show(value.state_dict()), getattr(value, "training", None)
    if isinstance(value, dict):
        return [(key, show(part)) for key, part in value.items()]
    if isinstance(value, (list, tuple, collections.deque)):
        return [show(part) for part in value]
    return repr(value.tolist() if hasattr(value, "tolist") else value)
model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
model[2].weight = model[0].weight
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
log, state, array, tensor = [], {"best": 0}, np.zeros(4), torch.zeros(4)
rows, view = [{"n": n} for n in range(3)], tensor[1:3]
holder = types.SimpleNamespace(model=model, recent=collections.deque(maxlen=2), row=rows[1])
tick, push, size = make_counter(log), functools.partial(list.append, log), 0
"""
ANYWHERE = [
    "train(model, optimizer)",
    "train(holder.model, torch.optim.SGD(holder.model.parameters(), 0.1))",
    "train(CFG.model, torch.optim.SGD(CFG.model.parameters(), CFG.rate / 10))",
    "CFG.rate = {n}",
    "CFG.model = copy.deepcopy(model[0])",
    "CFG.model = model[2]",
    "model[0].bias.data.fill_({n})",
    "model[0].bias.requires_grad_({n} % 2 == 0)",
    "model.train({n} % 2 == 0)",
    "model[1].reset_running_stats()",
    "optimizer.param_groups[0]['lr'] = {n} / 10",
    "optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))",
    "state['best'] = {n}",
    "state['best'] = {n} * 1.0",
    "state[{n}] = state.pop({n}, log)",
    "state['best'] = state.pop('best')",
    "state['saved'] = copy.deepcopy(model.state_dict())",
    "model.load_state_dict(state.get('saved', model.state_dict()))",
    "log.append({n})",
    "log.clear()",
    "tick({n})",
    "push(({n}, [size]))",
    "rows.reverse()",
    "rows[{n} % 3]['n'] += 1",
    "holder.row['n'] = {n}",
    "holder.row = rows[{n} % 3]",
    "holder.recent.append(torch.tensor({n}))",
    "holder.model = copy.deepcopy(model)",
    "view.add_({n})",
    "tensor[{n}] = array[{n}] + 1",
]
IN_THE_NOTEBOOK = [
    "array[{n}] += 1",
    "size = {n}",
    "log = [{n}]",
    "state = dict(state)",
    "rows = rows[1:] + [{{'n': {n}}}]",
    "model = copy.deepcopy(model)",
    "optimizer = torch.optim.Adam(model.parameters(), 0.1)",
]
NAMES = ["model", "optimizer", "log", "state", "rows", "array", "tensor", "view", "size"]
VALUES = [*NAMES, "vars(holder)", "CFG.model", "CFG.rate"]
IDENTITIES = (
    "[holder.model is model, model[2].weight is model[0].weight, CFG.model is model[2],"
    " [row is holder.row for row in rows], [part is log for part in state.values()]]"
)


def statements(templates):
    one = st.builds(lambda text, n: text.format(n=n), st.sampled_from(templates), st.integers(0, 3))
    return st.lists(one, min_size=1, max_size=3).map("\n".join)


class Twins(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.plain, self.nb = new_namespace(), Notebook()
        self.edit("torch.manual_seed(0)" + SETUP)

    @rule(source=statements(ANYWHERE[3:] + IN_THE_NOTEBOOK))
    def edit(self, source):
        exec(source, self.plain)
        self.nb.run(source)

    @rule(source=statements(ANYWHERE[:3] * 3 + ANYWHERE))
    def step(self, source):
        source += "\nfor part in (model, holder.model, CFG.model): part.zero_grad()"
        source += "\noptimizer.zero_grad(); del part"  # gradients do not travel
        exec(source, self.plain)
        assert "Conflict" not in self.nb.step(source)

    @rule(expression=st.sampled_from([*(f"show({value})" for value in VALUES), IDENTITIES]))
    def read_on_the_cores(self, expression):
        assert self.nb.on_cores(expression) == [eval(expression, self.plain)] * 2

    @rule(name=st.sampled_from(NAMES), rank=st.integers(0, 1))
    def pull(self, name, rank):
        exec(f"pulled = copy.deepcopy({name})", self.plain)
        self.nb.step(f"pulled = {name}")
        self.nb.pull("pulled", rank)
        assert self.nb.value("show(pulled)") == eval("show(pulled)", self.plain)
        self.nb.run("getattr(pulled, 'clear', getattr(pulled, 'double', int))()")

    @rule()
    def crash(self):
        assert set(self.nb.restart()) <= {"answer", "pulled"}

    @invariant()
    def the_notebook_is_current(self):
        expression = f"show([{', '.join(VALUES)}]), {IDENTITIES}"
        assert self.nb.value(expression) == eval(expression, self.plain)
        assert not self.nb.ledger.stale_names()


SEEDED = settings(
    max_examples=12,
    stateful_step_count=20,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
TestTwins = Twins.TestCase
TestTwins.settings = SEEDED


@SEEDED
@given(st.lists(statements(ANYWHERE[:3] * 3 + ANYWHERE) | st.booleans(), min_size=4, max_size=10))
def test_after_any_steps_and_restarts_a_fresh_start_has_what_the_notebook_gave(events):
    nb, expression = Notebook(), f"show([{', '.join(VALUES)}]), {IDENTITIES}"
    nb.run("torch.manual_seed(0)" + SETUP)
    at_first = nb.value(expression)
    for event in events:
        if type(event) is bool:
            nb.restart(fresh=event)
        else:  # a write through a view is the notebook's own to an array that the cores lack
            nb.step(f"tensor, view\n{event}")
    nb.restart(fresh=True)
    assert nb.on_cores(expression) == [at_first] * 2
