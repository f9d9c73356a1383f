"""Any mix of edits, assignments, steps, pulls and crashes shows a plain namespace's values."""

import os

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule
from in_process import Notebook, new_namespace

from xla_magics.sharing.values.identity import MOST_ITEMS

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
grid = np.zeros((2, 4)); line = grid[0]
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
    "array[{n}] += 1",
    "array.fill({n})",
    "line[{n}] = grid.sum() % 7 + 1",
    "grid.__imul__(-1)",
]
ASSIGNMENTS = [
    "size = {n}",
    "size += 1",
    "array = array + {n}",
    "array = grid[1]",
    "line = grid[{n} % 2]",
    "grid = np.full((2, 4), {n}.0); line = grid[1]",
    "log = [{n}]",
    "state = dict(state)",
    "rows = rows[1:] + [{{'n': {n}}}]",
    "model = copy.deepcopy(model)",
    "optimizer = torch.optim.Adam(model.parameters(), 0.1)",
]
NAMES = ["model", "optimizer", "log", "state", "rows", "array", "tensor", "view", "size"]
NAMES += ["grid", "line"]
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

    @rule(source=statements(ANYWHERE[3:] + ASSIGNMENTS))
    def edit(self, source):
        exec(source, self.plain)
        self.nb.run(source)

    @rule(source=statements(ANYWHERE[:3] * 3 + ANYWHERE + ASSIGNMENTS * 2))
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
        self.read_everything()
        assert set(self.nb.restart()) <= {"answer", "pulled"}

    @rule(value=st.sampled_from(VALUES))
    def read_one(self, value):
        """The other names stay on the cores, so that edits meet names that have not come home."""
        assert self.nb.value(f"show({value})") == eval(f"show({value})", self.plain)

    def teardown(self):
        self.read_everything()

    @rule()
    def read_everything(self):
        expression = f"show([{', '.join(VALUES)}]), {IDENTITIES}"
        assert self.nb.value(expression) == eval(expression, self.plain)
        assert not self.nb.shared_state.stale_names()


LONG_LISTS = """
class Row:
    def __init__(self, n): self.n, self.tags = n, [n]
rows = [{"n": n, "tags": [n]} for n in range(MOST_ITEMS + 9)]
rows[3]["row"], rows[4]["array"] = Row(3), np.zeros(2)
train, valid, tags = rows[2:], rows[:5], rows[1]["tags"]
row, array = rows[3]["row"], rows[4]["array"]
by_id = {each["n"]: each for each in rows}
def describe(value):
    if type(value) is dict:
        return {key: describe(part) for key, part in value.items()}
    return vars(value).copy() if type(value) is Row else repr(value)
"""
ON_LONG_LISTS = [
    "rows[{n}]['p'] = {n}",
    "train[{n}]['p'] = -{n}",
    "valid[{n}].pop('p', None)",
    "by_id[{n}]['tags'].append({n})",
    "tags.append({n})",
    "row.n += 1",
    "by_id[3]['row'].tags = [{n}]",
    "array[0] += 1",
    "by_id[4]['array'][1] = {n}",
    "rows[0], rows[{n}] = rows[{n}], rows[0]",
    "train.insert({n}, {{'n': -1, 'tags': tags}})",
    "valid = rows[{n} : {n} + 5]",
    "train = rows[{n}:]",
    "tags = train[{n}]['tags']",
]
LONG_VALUES = [
    *(f"[describe(each) for each in {name}[:7]]" for name in ("rows", "train", "valid")),
    "[describe(by_id[n]) for n in range(7)]",
    "describe(row), repr(tags), repr(array)",
]


class LongTwins(RuleBasedStateMachine):
    """The items of a long list keep their identity, as those of a short one do."""

    def __init__(self):
        super().__init__()
        self.plain, self.nb = new_namespace(), Notebook()
        self.edit(f"MOST_ITEMS = {MOST_ITEMS}" + LONG_LISTS)

    @rule(source=statements(ON_LONG_LISTS))
    def edit(self, source):
        exec(source, self.plain)
        self.nb.run(source)

    @rule(source=statements(ON_LONG_LISTS))
    def step(self, source):
        exec(source, self.plain)
        assert self.nb.step(source) == ""

    @rule(expression=st.sampled_from(LONG_VALUES))
    def read_on_the_cores(self, expression):
        assert self.nb.on_cores(expression) == [eval(expression, self.plain)] * 2

    @rule(expression=st.sampled_from(LONG_VALUES))
    def read(self, expression):
        assert self.nb.value(expression) == eval(expression, self.plain)

    def teardown(self):
        for expression in LONG_VALUES:
            self.read(expression)


SEEDED = settings(
    max_examples=int(os.environ.get("EXAMPLES", 12)),
    stateful_step_count=20,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
TestTwins = Twins.TestCase
TestTwins.settings = SEEDED
TestLongTwins = LongTwins.TestCase
TestLongTwins.settings = settings(SEEDED, max_examples=SEEDED.max_examples // 3)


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
            nb.step(f"tensor, view, grid, line\n{event}")
    nb.restart(fresh=True)
    assert nb.on_cores(expression) == [at_first] * 2
