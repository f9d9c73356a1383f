"""Whatever a loop carries is saved under its variable's name, or the resume is refused."""

import gc
import re
import time
import weakref
from pathlib import Path

import pytest
from resumed_cells import assert_resumes_exactly, kill, make_cell, new_kernel, run_cell, unbroken

from xla_magics import XlaMagicsError
from xla_magics.training.checkpoint.carried.encoding import Decoder, RebuildableClasses

PLATEAU = "plateau = lr_scheduler.ReduceLROnPlateau(optimizer, 'max', 0.5, 0)"
METER = """
class Meter:
    made = 0
    def __init__(self):
        self.total, self.count = 0.0, 0
    def add(self, value):
        self.total, self.count = self.total + value, self.count + 1
"""
CARRIED = {
    "counters": {
        "before": "step, best, losses = 0, float('inf'), []",
        "first": "step += 100; began_at = step",
        "each": "step += 1; losses.append((loss.item(), step - began_at))",
        "last": "if loss.item() < best: best = loss.item(); best_epoch = epoch",
        "weight": "min(1, step / 300)",
        "result": "step, best, best_epoch, losses",
    },
    "an EMA through .data": {
        "between": "ema = copy.deepcopy(model)",
        "each": "for e, w in zip(ema.parameters(), model.parameters()): e.data.lerp_(w.data, 0.1)",
        "result": "ema.state_dict()",
    },
    "an EMA that is rebound": {
        "before": "ema = {k: w.clone() for k, w in model.state_dict().items()}",
        "each": "ema = {k: (ema[k] + w) / 2 for k, w in model.state_dict().items()}",
        "result": "ema",
    },
    "an EMA by weight": {
        "before": "ema = {w: w.detach().clone() for w in model.parameters()}",
        "each": "for w in ema: ema[w] = (ema[w] + w.detach()) / 2",
        "result": "[ema[w] for w in model.parameters()]",
    },
    "an average that begins late": {
        "before": "swa = None",
        "first": "if epoch == 1: swa = copy.deepcopy(model)\nalias = swa",
        "each": "if alias: alias[0].weight.data.lerp_(model[0].weight.data, 0.5)",
        "result": "swa.state_dict()",
    },
    "torch's average": {
        "before": "swa = torch.optim.swa_utils.AveragedModel(model)",
        "each": "swa.update_parameters(model)",
        "result": "swa.state_dict()",
    },
    "an optimizer and a scheduler": {
        "before": PLATEAU,
        "parts": "model=model",
        "last": "plateau.step(-epoch)",
        "result": "optimizer.param_groups[0]['lr']",
    },
    "a scheduler made afterwards": {
        "between": "warm = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=14)",
        "each": "warm.step()",
    },
    "the model itself": {"parts": "values={}"},
    "an optimizer for each epoch": {
        "parts": "model=model",
        "first": "optimizer = torch.optim.Adam(model.parameters(), 0.1)",
    },
    "meters": {
        "before": METER + "overall, meters = Meter(), []",
        "first": "meter = Meter(); Meter.made += 1; meters.append(meter)",
        "each": "meter.add(loss.item()); overall.add(loss.detach())",
        "result": "Meter.made, overall.total, [(each.total, each.count) for each in meters]",
    },
    "records": {
        "before": """
            @dataclasses.dataclass(slots=True)
            class State:
                step: int = 0
            Row = collections.namedtuple("Row", "step path")
            state, space, rows = State(), types.SimpleNamespace(old=1), collections.deque(maxlen=3)
            history = collections.defaultdict(list)
        """,
        "each": "state.step += 1; rows.append((state.step, pathlib.Path('a'), loss.dtype))",
        "last": "history[0].append(np.float32(loss.item())); space.n = vars(space).pop('old', 2)",
        "result": "state.step, vars(space), [*rows], history",
    },
    "arrays and tables": {
        "before": """
            import pandas as pd
            oof, log = np.zeros(4), pd.DataFrame()
            marks = pd.DataFrame({"n": [0] * 4, "name": "a", "kind": pd.Categorical(["b"] * 4)})
        """,
        "last": """
            oof[epoch] = loss.item()
            log = pd.concat([log, pd.DataFrame({"loss": [loss.item()], "name": ["a"]})])
            marks.loc[epoch, "name"] = str(epoch)
        """,
        "result": "oof, log, marks",
    },
    "a closure and a global": {
        "before": """
            def counter():
                count = 0
                @torch.no_grad()
                def tick():
                    nonlocal count
                    global ticks
                    count, ticks = count + 1, ticks + 2
                    return count + ticks
                return tick
            tick = counter()
            globals()["ticks"] = 0
        """,
        "weight": "1 / tick()",
    },
    "generators": {
        "before": "own = np.random.default_rng(1), random.Random(2), torch.Generator()",
        "weight": "own[0].random() * own[1].random() * torch.rand((), generator=own[2])",
    },
    "what trains, and a model's own fields": {
        "before": "model[0].requires_grad_(False); model.scale = 1.0",
        "first": "if epoch == 1: model[0].requires_grad_(True); model.scale = 0.5",
        "weight": "model.scale",
    },
    "weights that are loaded afterwards": {"between": "nn.init.zeros_(model[0].weight)"},
    "a copy for each epoch": {
        "first": "anchor = model[0].weight.detach().clone()",
        "weight": "(1 + (model[0].weight - anchor).abs().sum())",
    },
    "a data set's fields": {
        "before": """
            class Scaled(Dataset):
                def __init__(self):
                    self.scale, self.shifts, self.cache = 1, np.zeros(12, np.float32), {}
                def __len__(self):
                    return 12
                def __getitem__(self, index):
                    return self.cache.setdefault(index, X[index]) * self.scale + self.shifts[index]
            loader = DataLoader(Scaled(), 3)
        """,
        "last": "if epoch == 0: loader.dataset.scale = 2\nloader.dataset.shifts += 0.5",
    },
    "a sampler that keeps its last draw": {
        "before": """
            class Drawing:
                def __len__(self):
                    return 12
                def __iter__(self):
                    self.rows = torch.randint(12, [12]).tolist()
                    return iter(self.rows)
            loader = DataLoader(X, 3, sampler=Drawing())
            loader.sampler.rows = [0]
        """,
    },
    "a sum that keeps its graph": {
        "before": "total = torch.zeros(())",
        "each": "total += loss",
        "result": "total",
    },
    "a library's objects": {
        "before": """
            import albumentations, timm.utils
            flip = albumentations.Compose([albumentations.HorizontalFlip()], seed=1)
            meter, best, model[0]._tool = timm.utils.AverageMeter(), None, io.StringIO
        """,
        "top": "x = torch.tensor(flip(image=x.numpy())['image'].copy())",
        "each": "meter.update(loss.item())",
        "last": "if epoch == 0: best = copy.deepcopy(model)",
        "result": "meter.avg, best(X), best[0]._tool",
    },
    "a buffer that grows": {
        "before": """
            class Buffer:
                def __init__(self):
                    self.rows = []
                def __len__(self):
                    return len(self.rows)
                def __getitem__(self, index):
                    return self.rows[index]
            buffer = Buffer()
        """,
        "top": "buffer.rows.append(x); x = x + random.choice(buffer)",
    },
    "enumerate, in bars": {
        "before": "from tqdm import tqdm; seen = []",
        "first": "bar = tqdm(enumerate(tqdm(run.batches(loader)), 1))",
        "target": "number, x",
        "batches": "bar",
        "each": "seen.append(number); bar.set_postfix(loss=1)",
        "result": "seen",
    },
    "enumerate, from the position": {
        "before": "seen = []",
        "target": "number, x",
        "batches": "enumerate(run.batches(loader), run.batch)",
        "each": "seen.append(number)",
        "result": "seen",
    },
    "a field on each weight": {
        "each": """
            for w in model.parameters():
                w.slow = getattr(w, "slow", w.data).lerp(w.data, 0.5)
                w.data.copy_(w.slow)
        """,
    },
    "a list behind its method": {
        "before": "losses = []; keep = losses.append",
        "each": "keep(loss.item())",
        "result": "losses",
    },
    "an object that is dropped": {
        "before": METER + "mixup = Meter(); tools = types.SimpleNamespace(noise=Meter())",
        "last": "if epoch == 0: mixup = tools.noise = None",
        "weight": "(1 + bool(mixup) + bool(tools.noise))",
    },
    "a scheduler inside a scheduler": {
        "before": """
            class Warm(lr_scheduler.LinearLR):
                def step(self):
                    super().step() if self.last_epoch < 5 else self.after.step()
            warm = Warm(optimizer)
            warm.after = lr_scheduler.ExponentialLR(optimizer, 0.9)
        """,
        "each": "warm.step()",
    },
    "a library's object that stops being plain data": {
        "before": "from sklearn.ensemble import BaggingRegressor; probe = BaggingRegressor()",
        "last": "probe.fit(X.numpy(), X[:, 0].numpy())",
        "result": "probe.n_estimators",
    },
    "a hook for each epoch": {
        "first": "hook = model[0].register_forward_hook(lambda _, x, y: y / 2)",
        "last": "hook.remove()",
    },
    "a file and a logger": {
        "before": "file, logger = io.StringIO(), logging.getLogger('train')",
        "each": "file.write('a'); logger.debug('a')",
        "last": "if epoch == 0: file, logger = io.StringIO(), logging.getLogger('other')",
    },
}


@pytest.mark.parametrize("in_a_function", [False, True])
@pytest.mark.parametrize("lines", CARRIED)
def test_a_run_that_is_killed_twice_equals_the_unbroken_one(lines, in_a_function, capsys):
    assert_resumes_exactly(make_cell(in_a_function, **CARRIED[lines]))
    assert "dits" not in capsys.readouterr().err


def test_the_batches_may_be_in_a_function_of_their_own():
    cell = """
def one_epoch(shadow, rate):
    total, seen = 0.0, []
    for number, x in enumerate(run.batches(loader)):
        may_die(epoch, run.batch)
        shadow += x.sum() * rate
        total += shadow.item()
        seen.append(number)
    return total, seen
run, shadow, answer = Checkpoint(FOLDER, every="0.000001s", values={}), torch.zeros(()), []
for epoch in run.epochs(4):
    loader = DataLoader(torch.arange(4.0))
    answer.append(one_epoch(shadow, LR * 2))
"""
    kill(cell)
    assert run_cell(cell) == unbroken(cell)
    kill(cell, FOLDER="edited")
    assert run_cell(cell, FOLDER="edited", LR=0)[2][0] == pytest.approx(2.4 + 2.6 * 3)


def test_objects_of_an_earlier_cell_go_back_to_the_save():
    head, _, tail = make_cell(
        before="step, losses = 0, []\n" + PLATEAU,
        each="step += 1; losses.append(step); plateau.step(-step)",
        result="step, losses",
    ).partition("run = ")
    cell, kernel = ("run = " + tail).replace("0.000001s", "1h"), new_kernel()
    expected = unbroken(head + cell)
    run_cell(head, kernel)
    kill(cell, (1, 2), kernel=kernel)
    kill(cell, (2, 3), kernel=kernel)
    assert run_cell(cell, kernel) == expected


def test_the_last_epoch_s_results_are_there_after_a_finished_run_is_run_again():
    cell = make_cell(last="score = loss.item()\nif epoch == 1: kept = copy.deepcopy(model)")
    first, second = new_kernel(), new_kernel()
    run_cell(cell, first)
    run_cell(cell, second)
    assert second.score == first.score and second.kept[0].bias.equal(first.kept[0].bias)


def test_what_does_not_change_and_a_batch_s_results_are_not_saved():
    cell = make_cell(
        before="base = nn.Linear(2, 99_999).requires_grad_(False); table = np.ones(99_999)",
        each="logits = base(x) * table[0]",
    )
    kill(cell)
    run_cell(cell)
    assert max(path.stat().st_size for path in Path().glob("ckpt/*/*.pt")) < 50_000


def test_a_value_that_the_loop_has_replaced_is_not_kept_alive():
    kernel = new_kernel()
    kernel.weakref = weakref
    cell = make_cell(
        before="ema = {'w': torch.zeros(2)}; first = weakref.ref(ema['w'])",
        each="ema = {'w': ema['w'] + 1}; assert first() is None",
        result="ema['w'].tolist()",
    )
    assert run_cell(cell, kernel)[1] == [16, 16]


def test_a_function_s_model_goes_when_the_function_returns():
    kernel = new_kernel()
    kernel.models = weakref.WeakSet()
    cell = make_cell(
        True, before="models.add(model)", target="_, x", batches="enumerate(run.batches(loader))"
    )
    kill(cell, models=set())
    gc.disable()
    try:
        run_cell(cell, kernel)
        assert not kernel.models
    finally:
        gc.enable()


def test_an_earlier_kernel_s_clock_is_not_put_back():
    cell = make_cell(
        before="began, times = time.time(), []",
        first="epoch_began = time.perf_counter()",
        each="times.append(min(began, epoch_began) - NOW); began = time.time()",
        result="times[-6]",
    )
    kill(cell, NOW=0)
    assert run_cell(cell, NOW=time.perf_counter())[1] > 0


@pytest.mark.parametrize(
    ("lines", "name"),
    [
        (
            {"first": "if epoch == 1: optimizer = torch.optim.Adam(model.parameters())"},
            "optimizer",
        ),
        ({"last": "if epoch == 0: loader = DataLoader(X, 3)"}, "loader"),
        ({"before": "others = itertools.cycle([1, 2, 3])", "weight": "next(others)"}, "others"),
        ({"before": "f = abs", "last": "f = lambda n: 2", "weight": "f(1)"}, "f"),
        (
            {"last": "if epoch == 0: model[0].weight.register_hook(lambda g: g / 2)"},
            "model[0].weight",
        ),
        ({"first": "if epoch == 1: model.register_forward_hook(lambda _, x, y: y / 2)"}, "model"),
        (
            {
                "before": "hook = model.register_forward_pre_hook(lambda _, x: x[0] / 2)",
                "each": "if (epoch, run.batch) == (2, 0): hook.remove()",
            },
            "model",
        ),
    ],
)
def test_what_bears_on_the_updates_and_cannot_be_put_back_is_refused(lines, name, capsys):
    cell = make_cell(**lines)
    kill(cell)
    assert capsys.readouterr().err.count(f"ckpt cannot keep `{name}`") == 1
    before = {path: path.read_bytes() for path in Path().glob("ckpt/*/*")}
    variable = name.partition("[")[0]
    refusal = rf"(?s)`{re.escape(name)}` cannot be put back.*accept=\['{variable}'\]"
    with pytest.raises(XlaMagicsError, match=refusal):
        run_cell(cell)
    assert before == {path: path.read_bytes() for path in Path().glob("ckpt/*/*")}
    assert run_cell(cell, ACCEPT=variable)


@pytest.mark.parametrize(
    ("batches", "target", "name"),
    [
        ("zip(run.batches(loader), loader)", "x, _", "zip"),
        ("itertools.islice(run.batches(loader), 3)", "x", "islice"),
    ],
)
def test_an_iterator_that_would_start_anew_in_mid_pass_is_refused(batches, target, name):
    kill(cell := make_cell(batches=batches, target=target))
    with pytest.raises(XlaMagicsError, match=f"The `{name}` in the loop"):
        run_cell(cell)


def test_a_group_that_the_loop_adds_is_named_with_the_way_on(capsys):
    add = "optimizer.add_param_group({'params': model[1].parameters()})"
    before = "optimizer = torch.optim.SGD(model[0].parameters(), 0.1)\n"
    kill(cell := make_cell(before=before, first=f"if epoch == 1: {add}"))
    assert capsys.readouterr().err.count("unless the cell makes that change before it") == 1
    with pytest.raises(XlaMagicsError, match="its group 1 was 2 tensors"):
        run_cell(cell)
    assert run_cell(make_cell(before=before + add)) == unbroken(cell)


def test_a_renamed_variable_is_refused_and_a_dropped_one_is_not():
    cell = make_cell(before="seen = []", each="seen.append(1)")
    kill(cell)
    with pytest.raises(XlaMagicsError, match="has `seen`, which the loop no longer uses"):
        run_cell(cell.replace("seen", "counted"))
    assert run_cell(make_cell()) == unbroken(cell)


def test_a_teacher_that_is_a_copy_of_the_restored_model_is_refused():
    lines = {"weight": "teacher(x).detach().abs().mean()"}
    copy = "teacher = copy.deepcopy(model)"
    kill(cell := make_cell(between=copy, **lines))
    with pytest.raises(XlaMagicsError, match=r"`teacher\[1\].weight` has other values"):
        run_cell(cell)
    assert run_cell(make_cell(before=copy, **lines)) == unbroken(cell)


def test_a_save_cannot_name_a_class_that_the_cell_does_not_have():
    decoder = Decoder(None, RebuildableClasses(set()), None)
    with pytest.raises(LookupError, match="Popen"):
        decoder.decode(("new", 0, ("object", ("subprocess", "Popen"), {}, [])))
