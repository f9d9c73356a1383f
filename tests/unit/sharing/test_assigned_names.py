"""A name that a step assigns comes home when it is read, and an outdated value is not read."""

import pytest
from in_process import Notebook

from xla_magics.errors import XlaMagicsError
from xla_magics.sharing.kernel.bring_home import OutdatedError


@pytest.fixture
def nb():
    return Notebook()


def refusal(nb, source):
    with pytest.raises(OutdatedError) as caught:
        nb.read(source)
    return str(caught.value)


READERS = """
def direct(): return preds
def indirect(): return direct()
class Writer:
    def write(self): return preds
    def name(self): return "writer"
writer, later = Writer(), functools.partial(indirect)
"""
READS = [
    "preds",
    "indirect()",
    "writer.write()",
    "later()",
    "[preds for _ in 'a'][0]",
    "eval('preds')",
    "globals()['preds']",
]


@pytest.mark.parametrize("read", READS)
def test_a_name_comes_home_however_it_is_read(nb, read):
    nb.run("preds = np.zeros(2)" + READERS)
    nb.step("preds = np.ones(2)")
    assert nb.value(read).tolist() == [1, 1]


@pytest.mark.parametrize("change", ["preds = np.full(2, rank)", "preds[rank] = 1"])
@pytest.mark.parametrize("read", READS)
def test_one_that_differs_is_refused_each_time_with_the_ways_out(nb, change, read):
    nb.run("preds = np.zeros(2)" + READERS)
    nb.step(change)
    for _ in range(2):
        message = refusal(nb, read)
        assert all(
            way in message for way in ("gather", "--out preds", "%tpu_pull preds", "preds =")
        )
    nb.run("preds = 5")
    assert nb.on_cores("preds") == [5, 5]


@pytest.mark.parametrize("change", ["preds = rank", "preds.append(rank)"])
@pytest.mark.parametrize(
    "source",
    [
        "def plot(): return preds",
        "class Plot:\n  def show(self): return preds\nplot = Plot()",
        "writer.name()",
        "preds = []; direct()",
        "for preds in [1]: print(preds)",
        "print('preds')",
        "del preds",
    ],
)
def test_code_that_does_not_read_it_runs(nb, change, source):
    nb.run("preds = []" + READERS)
    nb.step(change)
    nb.run(source)
    assert nb.shipment is None


def test_only_what_is_read_travels_and_then_it_is_shared(nb):
    nb.step("""
        torch.manual_seed(0)
        model, unread = nn.Linear(1, 1), np.ones(9)
        optimizer = torch.optim.SGD(model.parameters(), 1)
    """)
    nb.run("nn.init.zeros_(model.bias)")
    assert nb.shared_state.is_behind("unread") and nb.shared_state.is_behind("optimizer")
    nb.step("model(torch.ones(1)).backward(); optimizer.step()")
    assert nb.namespace["model"].bias.item() == -1
    assert nb.value("optimizer.param_groups[0]['params'][1] is model.bias")


def test_a_function_comes_with_the_names_that_it_reads(nb):
    nb.step("SCALE = 3\nclass Scaler:\n  def __call__(self, x): return SCALE * x\nscale = Scaler()")
    assert nb.value("scale(2), type(scale) is Scaler") == (6, True)


def test_a_name_that_only_one_core_assigned_is_refused(nb):
    nb.run("score = 0")
    nb.step("if rank == 0: score = 1")
    assert "differs" in refusal(nb, "score")


def test_a_read_that_cannot_be_seen_fails_and_does_not_give_the_old_value(nb):
    nb.run("preds = np.zeros(2)")
    nb.step("preds = np.ones(2)")
    for use in ("np.mean({})", "{} * 2", "list({})", "copy.deepcopy({})"):
        with pytest.raises(XlaMagicsError, match="before it has come home"):
            nb.run(use.format("globals()['sderp'[::-1]]"))


@pytest.mark.parametrize("change", ["preds = np.ones(2)", "preds[rank] = 1"])
@pytest.mark.parametrize("fresh", [False, True])
def test_what_was_lost_with_the_cores_is_refused_until_a_step_goes_on_without_it(nb, change, fresh):
    nb.run("preds = np.zeros(2)")
    nb.step(change)
    assert nb.restart(fresh) == ["preds"] and "lost" in refusal(nb, "preds")
    assert "lost" in nb.step("preds") and nb.value("preds.sum()") == 0


def test_a_fresh_start_has_the_notebook_s_own_value_even_after_a_read(nb):
    nb.run("history = []")
    for change in ("history = [*history, 1]", "history.append(1)", "history = [*history, 1]"):
        nb.step(change)
        assert nb.value("history") == [1]
        nb.restart(fresh=True)
    assert nb.on_cores("len(history)") == [0, 0] and "the notebook gave `history`" in nb.notes
    assert nb.value("history") == [1]


def test_a_pulled_copy_that_a_step_has_changed_since_comes_anew_or_is_refused(nb):
    nb.step("log = [1]; holder = [log]")
    nb.pull("log")
    nb.step("holder[0].append(2)")
    assert nb.value("log") == [1, 2]
    nb.step("own = [rank]")
    nb.pull("own", 1)
    nb.step("len(own)")
    assert nb.value("own") == [1]
    nb.step("own.append(3)")
    assert "differs" in refusal(nb, "own")


def test_a_step_s_arrays_stay_views_of_each_other_whichever_is_read_first(nb):
    nb.step("oofs = np.zeros((2, 2)); oof = oofs[0]; tensor = torch.from_numpy(oofs[1])")
    nb.run("oof[:] = 1")
    nb.run("tensor += 2")
    assert nb.value("oofs.sum()") == 6 and nb.on_cores("oofs.sum()") == [6, 6]


PARTS = """
class Meter:
    def __init__(self): self.total, self.name = 0, "loss"
    def mean(self): return self.total / 2
    def title(self): return self.name
meter, results, scores = Meter(), {"ids": [1], "oof": np.zeros(2)}, {}
folds, key, model = [np.zeros(2)], "oof", nn.Linear(1, 1)
def save(table): return table["oof"]
def make():
    seen = []
    return seen.append, lambda: seen
note, noted = make()
"""
CHANGE_PARTS = """
meter.total = results["oof"][0] = folds[0][0] = scores[rank] = meter.extra = rank
note(rank); noted; model.train(rank == 0)
"""


@pytest.mark.parametrize(
    "source",
    [
        *("meter.total", "meter.extra", "meter.mean()", "getattr(meter, 'total')"),
        *("results['oof']", "results.get('oof')", "results[key]", "save(results)"),
        *("np.mean(folds)", "sum(scores.values())", "noted()", "model.training"),
        *("meter.total += 1", "results['oof'][0] = 1"),
    ],
)
def test_an_outdated_part_is_refused_where_it_is_named(nb, source):
    nb.run(PARTS)
    nb.step(CHANGE_PARTS)
    assert "differs" in refusal(nb, source)


@pytest.mark.parametrize(
    ("source", "warning"),
    [
        ("meter.title()", "stale copy of `meter`"),
        ("list(results)", "`results['oof']` differs"),
        ("meter.name, results['ids']", ""),
        ("model(torch.ones(1)), model.state_dict()", ""),
        ("meter.total = 0; meter.total", ""),
        ("results['oof'] = [1]; save(results)", ""),
    ],
)
def test_any_other_part_is_only_warned_of_and_a_flag_not_even_that(nb, source, warning):
    nb.run(PARTS)
    nb.step(CHANGE_PARTS)
    said = nb.run(source)
    assert warning in said if warning else said == ""


def test_a_part_that_the_notebook_has_assigned_since_may_be_read(nb):
    nb.run(PARTS)
    nb.step(CHANGE_PARTS)
    nb.run("meter.total = 8; results['oof'] = [1]")
    assert nb.value("meter.mean(), save(results)") == (4, [1])
