"""What comes home, what stays and is said to, and how edits reach the cores."""

import gc
import sys
import weakref

import pytest
from in_process import Notebook

from xla_magics.errors import XlaMagicsError
from xla_magics.sharing.changes.change_scan import StaleReason
from xla_magics.sharing.kernel.bring_home import OutdatedError
from xla_magics.sharing.values.buffers import Segment

MODEL = """
model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.BatchNorm1d(1, affine=False))
weight = nn.init.zeros_(model[0].weight)
"""


@pytest.fixture
def nb():
    return Notebook()


def warnings(nb, source):
    return nb.read(source)


def refusal(nb, source):
    with pytest.raises(OutdatedError) as caught:
        nb.read(source)
    return str(caught.value)


@pytest.mark.parametrize(
    ("make", "change", "read"),
    [
        ("x = {1, 2}", "x.add(len(x) + 5)", "sorted(x)"),
        ("x = bytearray(b'a')", "x.append(98)", "bytes(x)"),
        ("x = collections.Counter('a')", "x.update('ab')", "dict(x)"),
        ("x = collections.defaultdict(list)", "x[len(x)].append(1)", "repr(dict(x))"),
        ("x = collections.OrderedDict(a=1, b=2, c=3)", "x.move_to_end(next(iter(x)))", "list(x)"),
        ("x = [{'n': [n]} for n in range(10_001)]", "x[5]['n'].append(1)", "repr(x[5])"),
        ("x = ([], 1)", "x[0].append(2)", "repr(x)"),
        ("x = collections.namedtuple('P', 'a')([])", "x.a.append(2)", "repr(x)"),
        ("x = np.array([[1], None], object)", "x[1] = [x[1]]; x[0].append(1)", "repr(x)"),
        ("x = np.random.default_rng(0)", "x.random()", "repr(x.bit_generator.state)"),
        ("x = np.random.RandomState(0)", "x.rand()", "x.get_state()[2]"),
        ("import random; x = random.Random(0)", "x.random()", "x.getstate()"),
        ("x = torch.Generator()", "torch.rand(1, generator=x)", "x.get_state().tolist()"),
        ("x = iter([1, 2, 3, 4])", "next(x)", "x.__length_hint__()"),
        ("import io; x = io.StringIO()", "x.write('a')", "x.getvalue()"),
        ("import pandas; x = pandas.DataFrame({'a': [1]})", "x[x.shape[1]] = 2", "x.to_dict()"),
        ("import pandas; x = pandas.Series([1.0] * 9999)", "x[0] += 1", "float(x.sum())"),
        ("x = torch.ones(2, 3).t()", "x[0] += 1", "x.tolist()"),
        ("x = torch.ones(2).bfloat16()", "x.data = x.data.repeat(2).double()", "x.tolist()"),
        ("x = torch.ones(0)", "x.data = torch.ones(len(x) + 1)", "x.tolist()"),
        ("x = nn.LSTM(1, 1)", "x.weight_hh_l0.data += 1", "x(torch.ones(2, 1))[0].tolist()"),
        (
            "x = nn.utils.parametrizations.weight_norm(nn.Linear(2, 1))",
            "x.parametrizations.weight.original1.data += 1",
            "x.weight.tolist()",
        ),
        (
            "x = nn.Linear(1, 1); P = nn.utils.parametrize",
            "P.remove_parametrizations(x, 'bias') if P.is_parametrized(x) else "
            "P.register_parametrization(x, 'bias', nn.Tanh())",
            "x.bias.tolist(), type(x).__name__, list(x.state_dict())",
        ),
        (
            "class X(torch.optim.SGD):\n  rho = 0\nx = X([torch.ones(1)])\n"
            "x.inner = X(x.param_groups); scheduler = torch.optim.lr_scheduler.StepLR(x, 1)",
            "x.rho += 1; x.inner.param_groups[0]['lr'] *= 2; x.step()",
            "x.rho, x.param_groups[0]['lr']",
        ),
        ("x = nn.LazyLinear(1)", "x.out_features += 1", "x.out_features"),
        ("def x(a=[]): return a", "x().append(1); x.n = len(x())", "repr(x()), x.n"),
        ("class X:\n  __slots__ = ('a',)\nx = X(); x.a = 0", "x.a += 1", "x.a"),
        ("@dataclasses.dataclass\nclass X:\n  a: int = 0\nx = X()", "x.a += 1", "repr(x)"),
        ("class X(list):\n  n = 0\nx = X()", "x.append(1); x.n += 2", "list(x), x.n"),
        (
            "class X(dict):\n  def __init__(s): s.__dict__ = s\nx = X(); x.a = 0",
            "x.a += 1",
            "x.a, x['a']",
        ),
        (
            "class X:\n  def __getstate__(s): return {'text': str(s.a)}\n"
            "  def __setstate__(s, state): s.a = int(state['text'])\nx = X(); x.a = 0",
            "x.a += 1",
            "x.a",
        ),
        (
            "import enum\nclass E(enum.Enum):\n  A = 1; B = 2; C = 3; D = 4\nx = [E.A]",
            "x[0] = E(x[0].value + 1)",
            "x[0].name, type(x[0]) is E",
        ),
        (
            "class X(nn.Module):\n  def __init__(s): super().__init__()\nx = []",
            "x.append(X())",
            "[type(each) is X for each in x]",
        ),
    ],
)
def test_a_change_on_either_side_shows_on_both(nb, make, change, read):
    plain = Notebook()
    for each in (nb, plain):
        each.run(f"torch.manual_seed(0)\n{make}\nalias = [x]")
    for run in (nb.step, nb.run, nb.step):
        run(change)
        plain.run(change)
        assert [nb.value(read), *nb.on_cores(read)] == [plain.value(read)] * 3
    assert nb.value("alias[0] is x") and not nb.shared_state.stale_names()


def test_a_value_that_cannot_change_in_place_is_replaced(nb):
    nb.run("import array; x = array.array('i')")
    for run in (nb.step, nb.run, nb.step):
        run("x.append(1)")
    assert [nb.value("len(x)"), *nb.on_cores("len(x)")] == [3, 3, 3]


@pytest.mark.parametrize("run", ["run", "step"])
def test_a_lazy_layer_gets_its_weights_on_either_side(nb, run):
    nb.run("model = nn.LazyLinear(1); optimizer = torch.optim.SGD(model.parameters(), 1)")
    nb.step("model, optimizer")
    getattr(nb, run)("torch.manual_seed(0); model(torch.ones(3))")
    nb.step("model.bias.data.zero_(); model(torch.ones(3)).backward(); optimizer.step()")
    assert nb.value("type(model) is nn.Linear, model.weight.numel(), model.bias.item()") == (
        1,
        3,
        -1,
    )


def test_a_fresh_start_makes_a_lazy_layer_lazy_again(nb):
    nb.run("model = nn.LazyLinear(1)")
    for size in (3, 5):
        nb.step(f"torch.manual_seed(0); model(torch.ones({size}))")
        assert nb.value("model.weight.numel()") == size
        nb.restart(fresh=True)


@pytest.mark.parametrize("may_lend", [True, False])
def test_tensors_of_any_layout_come_home_from_a_core_s_memory_or_through_a_file(nb, may_lend):
    nb.may_lend = may_lend
    nb.run("x = [torch.zeros(2**19), torch.zeros(2, 3).t(), torch.zeros(()), torch.zeros(0)]")
    nb.step("for part in x: part += 1\nx.append(torch.arange(6).view(2, 3).t())")
    assert nb.value("[part.sum().item() for part in x], x[4][0, 1]") == ([2**19, 6, 1, 0, 15], 3)


def test_weights_whose_core_dies_as_they_come_home_are_stale(nb, monkeypatch):
    nb.run(MODEL)
    monkeypatch.setattr("os.preadv", lambda *_: 0)
    nb.step("weight.data += 1")
    assert "`weight` is out of date" in refusal(nb, "weight")


def test_what_did_not_change_does_not_travel(nb):
    nb.run(MODEL + "other = torch.ones(3)")
    nb.step("model, other")
    assert nb.shipment is None
    nb.step("other += 1")
    assert not nb.parcel.shipment.records and len(nb.shipment.patches) == 1
    nb.step("model, other")
    assert not nb.parcel.shipment.patches and nb.shipment is None


def test_only_the_field_that_differs_stays_and_edits_still_reach_the_cores(nb):
    nb.run("class CFG:\n  rate = best = 0\ndef describe(): return vars(CFG)")
    nb.step("CFG.rank = rank; CFG.best = 5")
    assert nb.value("CFG.best") == 5 and not hasattr(nb.namespace["CFG"], "rank")
    assert warnings(nb, "CFG.best") == "" and "%tpu_pull CFG" in warnings(nb, "describe()")
    nb.run("CFG.rate = 2")
    assert nb.on_cores("CFG.rate, CFG.rank") == [(2, 0), (2, 1)] and nb.notes == ""
    nb.run("CFG.rank = 7")
    assert nb.on_cores("CFG.rank") == [7, 7] and "replaces what each core" in nb.notes
    assert not nb.shared_state.stale_names()


def test_weights_that_differ_stay_and_an_edit_does_not_overwrite_them(nb):
    nb.run(MODEL + "class Saver:\n  def save(self): return model\nsaver = Saver()")
    nb.run("wrapper = [nn.Sequential(model)]")
    nb.step("model[0].weight.data += rank + 1; model(torch.rand(2, 1))")
    assert nb.namespace["weight"].item() == 0
    assert nb.value("model.training, model._modules['1'].num_batches_tracked.item()") == (True, 1)
    for source in ("model.eval()", "saver.save()", "wrapper[0]"):
        assert "[0].weight` differs from core to core" in refusal(nb, source)
    nb.namespace["model"].half()  # as a thread might
    assert nb.on_cores("model[0].weight.item()") == [1, 2] and "Conflict: `model`" in nb.notes
    assert nb.on_cores("model[0].weight.item()") == [1, 2] and nb.notes == ""
    assert "model" in nb.restart()
    assert nb.on_cores("model[0].weight.item()") == [0, 0] and "were lost" in nb.notes


def test_weights_come_home_once_they_are_equal_again(nb):
    nb.run(MODEL)
    nb.step("weight.data += rank")
    nb.step("weight.data += 3 - rank")
    assert nb.value("weight.item()") == 3 and not nb.shared_state.stale_names()


@pytest.mark.parametrize(("independent", "mean"), [(False, 0.1), (True, 0)])
def test_the_buffers_of_replicas_are_rank_0_s(nb, independent, mean):
    nb.run(MODEL)
    nb.step("model[1](torch.ones(2, 1) + rank)", independent)
    assert nb.namespace["model"][1].running_mean.item() == pytest.approx(mean)
    assert bool(nb.shared_state.stale_names()) == independent


def test_over_the_limit_the_model_comes_and_its_optimizer_s_state_stays(nb):
    nb.run("model = nn.Linear(9, 1); optimizer = torch.optim.Adam(model.parameters(), 1)")
    train = "model(torch.ones(9)).sum().backward(); optimizer.step()"
    nb.step(train, most_bytes=50)
    assert nb.shared_state.stale_names() == {"optimizer": StaleReason.LARGE}
    assert nb.on_cores("model.bias.item()")[0] == nb.value("model.bias.item()")
    nb.step(train, most_bytes=10)
    assert nb.shared_state.stale_names()["model"] is StaleReason.LARGE


@pytest.mark.parametrize("size", [4, 2**19])
@pytest.mark.parametrize("make", ["np.zeros({})", "torch.zeros({})", "np.zeros((2, {})).T[:, 1]"])
def test_a_write_to_an_array_comes_home_if_it_is_the_same_on_all_cores(nb, make, size):
    nb.run(f"scores = {make.format(size)}")
    nb.step("scores[:2] = 1")
    nb.run("scores[0] = 0; scores *= 2")
    assert nb.on_cores("scores[:4].tolist()") == [[0, 2, 0, 0]] * 2
    nb.step("scores[rank] = 5")
    for source in ("scores.sum()", "scores[3] = 7"):
        assert "`scores` differs from core to core" in refusal(nb, source)
    nb.step("scores[:2] = 3")
    assert nb.value("scores[:4].tolist()") == [3, 3, 0, 0]


def test_views_of_one_array_stay_so_even_when_sent_apart(nb):
    nb.run("whole = np.zeros(4); tensor = torch.from_numpy(whole)")
    nb.step("whole")
    nb.run("part = whole[2:]")
    assert nb.on_cores("part.fill(1) or whole.tolist(), tensor.tolist()")[1] == ([0, 0, 1, 1],) * 2


def test_so_do_those_of_a_tensor_that_has_come_home(nb):
    nb.run("whole = torch.zeros(4)")
    nb.step("whole += 1")
    nb.run("part = whole[2:]")
    nb.step("part += 1; whole *= 2")
    assert nb.value("whole.tolist()") == [2, 2, 4, 4]


@pytest.mark.parametrize("length", [4, 2**18])
def test_a_write_through_a_view_reaches_an_array_that_the_cores_never_had(nb, length):
    nb.run(f"oofs = np.zeros((9, {length})); first, second = oofs[:2]")
    nb.step("first[:2] = 1")
    assert nb.value("oofs.sum()") == 2
    assert nb.on_cores("first.fill(0) or oofs.sum()") == [0, 0]
    nb.step("first[0] = 3; second[0] = rank")
    assert nb.value("first[0]") == 3 and "differs" in refusal(nb, "oofs.sum()")
    assert nb.on_cores("oofs.sum()") == [3, 4] and nb.notes == ""


def test_the_array_around_a_stale_view_is_refused_also_once_the_view_is_deleted(nb):
    nb.run("oofs = np.zeros((4, 2)); oof, other = oofs.T")
    nb.step("oof[rank] = 1")
    assert nb.value("other.sum()") == 0
    nb.run("del oof")
    assert "differs" in refusal(nb, "oofs.sum()")


def test_so_is_a_table_that_lies_in_a_stale_array(nb):
    nb.run("import pandas; oof = np.zeros(2); table = pandas.DataFrame({'p': oof}, copy=False)")
    nb.step("oof[rank] = 1")
    assert "differs" in refusal(nb, "table.to_csv()")


def test_a_read_only_view_follows_the_array_around_it(nb):
    nb.run("whole = np.zeros(4); part = whole[:2]; part.flags.writeable = False")
    nb.step("whole += len(part)")
    assert nb.value("part.tolist()") == [2, 2]


@pytest.mark.parametrize("length", [20, 20_000])
@pytest.mark.parametrize("source", ["rows", "valid", "valid[0]['p']", "most"])
def test_rows_that_differ_are_refused_through_any_list(nb, length, source):
    nb.run(f"rows = [{{'n': n}} for n in range({length})]; valid, most = rows[:5], rows[1:]")
    nb.step("for row in rows: row['p'] = rank")
    assert "differs" in refusal(nb, source)


def test_a_fresh_start_has_the_rows_of_a_long_list_as_the_notebook_gave_them(nb):
    nb.run("rows = [{'n': 0} for _ in range(20_000)]; first = rows[0]")
    for _ in range(2):
        nb.step("for row in rows: row['n'] += 1")
        assert nb.value("first, rows[-1], rows[0] is first") == ({"n": 1}, {"n": 1}, True)
        nb.restart(fresh=True)


def test_a_long_list_whose_rows_share_something_large_or_form_a_cycle_is_followed(nb):
    nb.run("table = [0] * 9999; rows = [{'table': table} for _ in range(20_000)]")
    nb.run("chain = [[n] for n in range(20_000)]; chain[-1].append(chain)")
    nb.step("rows[0]['table'][0] = chain[0][0] = 7")
    assert nb.value("table[0], chain[-1][1][0]") == (7, [7])


def test_a_step_looks_only_at_what_it_can_reach(nb):
    nb.run("rows, small = [[n] for n in range(20_000)], [0]")
    nb.step("holder = types.SimpleNamespace(rows=rows); small")
    key = nb.shared_state.heap.key_of(nb.namespace["rows"])
    nb.run("rows[0][0] = 5")
    nb.step("small.append(1)")
    assert key not in nb.parcel.reached
    assert nb.on_cores("holder.rows[0][0]") == [5, 5]


def test_code_that_only_a_library_holds_sees_edits_and_its_changes_come_home(nb):
    nb.run("settings, calls = {'rate': 1}, []")
    for core in nb.cores:
        core.namespace["__library__"] = {}
    nb.step("__library__['hook'] = lambda: calls.append(settings['rate'])")
    nb.run("settings['rate'] = 2")
    nb.step("__library__['hook']()")
    assert nb.value("calls") == [2]


def test_an_array_that_is_reshaped_in_place_is_replaced_wherever_it_is_held(nb):
    nb.run("x = np.zeros(4); holder = {'x': x}")
    nb.step("x, holder")
    nb.run("x.resize((2, 2))")
    assert nb.on_cores("holder['x'].shape, holder['x'] is x") == [((2, 2), True)] * 2


def test_editing_a_big_array_does_not_grow_the_shared_memory(nb):
    nb.run("big, small = np.zeros(2**19), []")
    for _ in range(4):
        nb.run("big += 1; small.append(np.ones(9999))")
        assert nb.on_cores("big[5], len(small)")[1][0] == nb.value("big[5]")
    segments = {
        node.elements.extent.segment for node in nb.shared_state.heap.shared() if node.elements
    }
    assert all(type(each) is Segment for each in segments)
    assert sum(each.size for each in segments) < 1.1 * 2**22


def test_hooks_and_iterators_stay_behind_quietly_and_a_lock_is_named(nb):
    nb.run(MODEL + "state = {}")
    nb.step("""
        model.register_forward_hook(lambda *_: None)
        state["batches"] = (n for n in [1]); state["epoch"] = 1
    """)
    assert nb.value("state, len(model._forward_hooks)") == ({"epoch": 1}, 0)
    assert not nb.shared_state.stale_names()
    nb.step("state['lock'] = threading.Lock()")
    assert nb.shared_state.stale_names() == {"state": StaleReason.CANNOT}


def test_a_weight_s_hooks_go_to_the_cores_and_the_cores_own_stay_there(nb):
    gradient = "torch.autograd.grad(weight.sum(), weight)[0].item()"
    nb.run(MODEL)
    nb.step("weight.register_hook(lambda grad: grad * 2)")
    assert nb.value(gradient) == 1
    nb.run("torch.utils.hooks.RemovableHandle.next_id += 1; mine = weight.register_hook(torch.neg)")
    assert nb.on_cores(gradient) == [-2, -2]
    nb.step("weight.register_hook(lambda grad: grad * 3)")
    assert nb.value(gradient) == -1
    nb.run("mine.remove()")
    assert nb.on_cores(gradient) == [6, 6] and not nb.shared_state.stale_names()


def test_an_optimizer_s_hooks_do_the_same(nb):
    nb.run(MODEL + "optimizer, calls = torch.optim.SGD([weight]), []")
    nb.run("optimizer.register_step_post_hook(lambda *_: calls.append('after'))")
    nb.step("optimizer.register_step_pre_hook(lambda *_: calls.append('before')); optimizer.step()")
    nb.run("optimizer.step()")
    assert nb.value("calls") == ["before", "after", "after"]


@pytest.mark.parametrize("hook", ["model[0].register_forward_hook", "weight.register_hook"])
def test_the_hooks_that_went_with_the_cores_are_named_once(nb, hook):
    nb.run(MODEL)
    nb.step(f"{hook}(lambda *_: None)")
    assert nb.step("model") == ""
    nb.restart()
    assert "registered on `model` went with" in nb.step("model")
    nb.restart()
    assert nb.step("model") == ""


def test_a_parametrized_model_can_be_pulled(nb):
    nb.step("model = nn.utils.parametrizations.weight_norm(nn.Linear(2, 1))")
    nb.pull("model")
    assert nb.value("model.weight.tolist()") == nb.on_cores("model.weight.tolist()")[0]


def test_an_edit_that_cannot_be_sent_fails_only_the_cells_that_read_it(nb):
    nb.run("state = {}")
    nb.step("state")
    nb.run("state['inner'] = [threading.Lock()]")
    assert nb.on_cores("'state' in globals().keys() - {0}") == [False, False]
    with pytest.raises(XlaMagicsError, match=r"`state` \(cell line 1\).*lock"):
        nb.step("state")
    nb.run("state['inner'] = 1")
    assert nb.on_cores("dict(state)") == [{"inner": 1}] * 2


def test_pulled_copies_are_detached_from_the_cores_and_from_each_other(nb):
    nb.run(MODEL)
    nb.step("model[0].weight.data += rank + 1")
    for rank in range(2):
        nb.pull("model", rank)
        nb.run(f"fold{rank} = model")
    nb.run("folds = [fold0, fold1]")
    assert nb.on_cores("[fold[0].weight.item() for fold in folds]") == [[1, 2]] * 2
    nb.run("model.half()")
    assert nb.on_cores("model[0].weight.dtype.itemsize") == [4, 4] and "Conflict" in nb.notes


def test_after_a_crash_a_pulled_copy_serves_where_the_original_was_stale(nb):
    nb.run(MODEL)
    nb.step("model[0].weight.data += rank + 1")
    nb.pull("model", 1)
    assert nb.restart() == ["model"]
    assert nb.on_cores("model[0].weight.item()") == [2, 2] and "brought back earlier" in nb.notes


def test_a_fresh_start_has_what_the_notebook_gave_and_a_crash_what_came_home(nb):
    nb.run(MODEL + "history = []; optimizer = torch.optim.SGD([weight], 1, momentum=1)")
    train = "weight.grad = torch.ones(1, 1); optimizer.step(); history.append(weight.item())"
    nb.step(train)
    nb.restart()
    assert "continues from the trained weights in" in nb.step(train)
    assert nb.value("history") == [-1, -3]
    for _ in range(2):
        nb.restart(fresh=True)
        assert "the values that the notebook gave" in nb.step(train)
        assert nb.value("history, weight.item()") == ([-1], -1)


def test_a_fresh_start_also_rewinds_what_a_step_trained_and_then_replaced(nb):
    nb.run(MODEL + "holder = [model]; del model, weight")
    nb.step("holder[0][0].weight.data += 1")
    nb.step("holder[0] = copy.deepcopy(holder[0])")
    nb.restart(fresh=True)
    assert nb.on_cores("holder[0][0].weight.item()") == [0, 0]


@pytest.mark.parametrize(
    ("make", "grow"), [("[0]", "x.extend([n] for n in range(20_000))"), ("{0: 0}", "x |= big")]
)
def test_a_container_that_grows_into_a_data_set_is_then_one_object(nb, make, grow):
    nb.run(f"x = {make}; big = {{n + 1: [n] for n in range(20_000)}}")
    nb.step("x[0] = 1")
    nb.step(grow)
    assert (
        nb.value("len(x), x[0], x[9]") == (20_001, 1, [8]) and len(nb.shared_state.heap.nodes) < 9
    )
    nb.restart(fresh=True)
    assert nb.on_cores("repr(x)") == [make] * 2


def test_reading_after_a_fresh_start_does_not_cost_the_notebook_its_training(nb):
    nb.run(MODEL)
    nb.step("weight.data += 1")
    nb.restart(fresh=True)
    assert nb.on_cores("model[0].weight.item()") == [0, 0]
    assert nb.value("weight.item()") == 1 and "started again" in warnings(nb, "model")
    nb.run("model = copy.deepcopy(model)")
    assert nb.on_cores("model[0].weight.item()") == [1, 1]


def test_a_checkpoint_equal_to_what_came_home_is_the_notebook_s_own(nb):
    nb.run(MODEL)
    nb.step("weight.data += 1; model[1].running_mean = torch.ones(1)")
    nb.restart(fresh=True)
    nb.run("model.load_state_dict(copy.deepcopy(model.state_dict()))")
    assert nb.on_cores("model[0].weight.item(), model[1].running_mean.item()") == [(1, 1)] * 2


def test_a_name_that_is_outdated_on_the_cores_is_refreshed_or_gone(nb):
    nb.run("fold, rows, unsent = 0, [0], 5")
    nb.step("fold, rows")
    nb.run("fold, rows = 1, [1]")
    nb.step("pass")
    assert nb.cores[0].namespace["fold"] == 1 and "rows" not in nb.cores[0].namespace
    assert nb.on_cores("eval('unsent + rows[0]')") == [6, 6]


def test_both_sides_let_go_of_what_the_notebook_deletes(nb):
    nb.run(MODEL)
    nb.step("model")
    ours, theirs = (weakref.ref(n["model"][0]) for n in (nb.namespace, nb.cores[0].namespace))
    nb.plan = None
    nb.run("del model, weight")
    assert ours() is None
    nb.step("pass")
    gc.collect()
    assert theirs() is None


def test_a_core_lets_go_of_an_unchanged_model_as_soon_as_the_cell_does(nb):
    nb.run(MODEL)
    nb.step("model")
    core = nb.cores[0]
    old = weakref.ref(core.namespace.pop("model")[0].weight)
    core.core_heap.release()
    gc.collect()
    assert old() is None


def test_a_module_that_cannot_all_be_sent_is_still_followed(nb, tmp_path, monkeypatch):
    source = "import threading\nLOCK = threading.Lock()\nSIZES = [1]"
    (tmp_path / "own_settings.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    nb.run("import own_settings")
    try:
        assert nb.on_cores("own_settings.SIZES[0]") == [1, 1]
    finally:
        del sys.modules["own_settings"]
