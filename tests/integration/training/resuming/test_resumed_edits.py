"""Between two runs the user edits a setting, the data or a `break`."""

import contextlib

import pytest
from resumed_cells import RATES, Killed, kill, make_cell, new_kernel, run_cell, unbroken

from xla_magics import Checkpoint, XlaMagicsError

SCHEDULES = {
    "none": "types.SimpleNamespace(step=int)",
    "cosine": "lr_scheduler.CosineAnnealingLR(optimizer, N, eta_min=1e-4)",
    "steps": "lr_scheduler.MultiStepLR(optimizer, [N // 4, N // 2])",
    "one cycle": "lr_scheduler.OneCycleLR(optimizer, LR, total_steps=N)",
    "restarts": "lr_scheduler.CosineAnnealingWarmRestarts(optimizer, N // 3)",
    "formula": "lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / N)",
    "sequence": """lr_scheduler.SequentialLR(optimizer, [lr_scheduler.LinearLR(optimizer, 0.1),
        lr_scheduler.CosineAnnealingLR(optimizer, N)], [3])""".replace("\n", ""),
    "chain": """lr_scheduler.ChainedScheduler([lr_scheduler.LinearLR(optimizer, total_iters=N),
        lr_scheduler.ExponentialLR(optimizer, 0.9)])""".replace("\n", ""),
}


def scheduled(schedule, is_listed=True, step="schedule.step()"):
    parts = "model=model, optimizer=optimizer" + (", schedule=schedule" if is_listed else "")
    return make_cell(before=f"rates, schedule = [], {schedule}", parts=parts, each=step, **RATES)


@pytest.mark.parametrize("edit", [{"LR": 0.001}, {"N": 40}])
@pytest.mark.parametrize("is_listed", [True, False])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_rates_go_on_as_in_a_run_that_had_the_edit(schedule, is_listed, edit, capsys):
    cell = scheduled(SCHEDULES[schedule], is_listed and schedule != "none")
    kill(cell, (1, 2), N=20)
    edit = {"N": 20} | edit
    kill(cell, (2, 1), **edit)
    is_noted = "Your edits take effect" in capsys.readouterr().err
    assert is_noted == (schedule != "none" or "LR" in edit)
    assert run_cell(cell, **edit)[1][6:] == pytest.approx(unbroken(cell, **edit)[1][6:])
    assert "edits" not in capsys.readouterr().err


def test_the_note_names_the_setting_and_the_rate(capsys):
    cell = scheduled("lr_scheduler.CosineAnnealingLR(optimizer, N)")
    run_cell(cell, N=8, EPOCHS=1)
    run_cell(cell, N=12, LR=0.01)
    assert (
        "Your edits take effect from here: `optimizer.param_groups[0]['lr']` is now 0.01, and was "
        "0.1; `schedule.T_max` is now 12, and was 8. The learning rate goes on at 0.0075."
    ) in capsys.readouterr().err


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_rate_that_a_plateau_has_halved_stays_halved(is_listed):
    plateau = "lr_scheduler.ReduceLROnPlateau(optimizer, 'max', 0.5, PATIENCE)"
    cell = scheduled(plateau, is_listed, "schedule.step(-len(rates))")
    kill(cell, (1, 0), PATIENCE=2)
    assert run_cell(cell, LR=0.001, PATIENCE=99)[1][4:] == pytest.approx([0.0005] * 12)


@pytest.mark.parametrize(
    ("before", "between", "expected"),
    [
        ("optimizer.param_groups[0]['momentum'] = N", "pass", 0.9),
        ("pass", "optimizer.param_groups[0]['momentum'] *= N", 0.45),
    ],
)
def test_other_settings_are_applied_wherever_the_cell_gives_them(before, between, expected):
    cell = make_cell(before=before, between=between, result="optimizer.param_groups[0]['momentum']")
    kill(cell, N=0.1)
    assert run_cell(cell, N=0.9)[1] == expected


def test_what_the_cell_assigns_after_the_checkpoint_is_no_edit(capsys):
    cell = make_cell(
        before="values, schedule = {'id': None}, lr_scheduler.StepLR(optimizer, 3)",
        parts="model=model, optimizer=optimizer, schedule=schedule, values=values",
        between="optimizer.param_groups[0]['momentum'] = 0.9\nif run.step == 0: values['id'] = N",
        each="schedule.step()",
        result="values",
    )
    kill(cell, (1, 1), N=1)
    kill(cell, (2, 1), N=2)
    assert run_cell(cell, N=3) == unbroken(cell, N=1)
    assert "edits" not in capsys.readouterr().err


def test_a_listed_dict_and_an_object_keep_their_counts_and_take_their_edits(capsys):
    cell = make_cell(
        before="values = {'count': 0, 'decay': N}; ema = types.SimpleNamespace(count=0, decay=N)",
        parts="model=model, values=values",
        each="values['count'] += 1; ema.count += 1",
        result="values, vars(ema)",
    )
    kill(cell, N=0.9)
    assert run_cell(cell, N=0.5)[1:] == [{"count": 16, "decay": 0.5}] * 2
    assert "`ema.decay` is now 0.5, and was 0.9; `values['decay']`" in capsys.readouterr().err


def test_a_layer_that_the_cell_now_freezes_stays_as_it_was_saved():
    cell = make_cell(before="model[0].requires_grad_(N)")
    saved = run_cell(cell, N=True, EPOCHS=1)[0]
    assert run_cell(cell, N=False)[0]["0.weight"] == saved["0.weight"]


@pytest.mark.parametrize(
    ("cell", "name"),
    [
        (make_cell(before="scale = N / 20", last="scale *= 0.9", weight="scale"), "scale"),
        (scheduled("lr_scheduler.OneCycleLR(optimizer, LR, total_steps=N)"), "schedule"),
        (
            scheduled(
                "lr_scheduler.CosineAnnealingLR(optimizer, N)",
                step="schedule.step(); optimizer.param_groups[0]['lr'] *= 0.9",
            ),
            "schedule.T_max",
        ),
    ],
)
def test_an_edit_whose_effect_cannot_be_known_is_refused_by_its_name(cell, name):
    kill(cell, N=20)
    with pytest.raises(XlaMagicsError, match=f"`{name}.* is now"):
        run_cell(cell, N=5)
    assert run_cell(cell, N=5, ACCEPT=[name.split(".")[0]]) == unbroken(cell, N=20)


AUGMENTED = """
class Augmented(Dataset):
    def __len__(self):
        return 12
    def __getitem__(self, index):
        image = X[index] + torch.randn(2) + random.SystemRandom().choice([0, 0, 1])
        return {"image": image, "label": np.int64(index * FOLD)}
"""
DATA = {
    "values": {"before": "loader = DataLoader(X * FOLD, 3)"},
    "length": {"before": "loader = DataLoader(X[FOLD:], 3)"},
    "subset": {"before": "loader = DataLoader(Subset(X * 0, range(FOLD, FOLD + 9)), 3)"},
    "sampler": {"before": "loader = DataLoader(X, 1, sampler=SubsetRandomSampler([0, 5, FOLD]))"},
    "list": {"before": "loader = [*(X * FOLD).split(3)]"},
    "made in the loop": {"before": "data = X * FOLD", "first": "loader = DataLoader(data + 1, 3)"},
    "without run.batches": {"before": "data = X * FOLD", "batches": "DataLoader(data, 3)"},
    "chosen in the loop": {"batches": "run.batches(DataLoader(X * FOLD, 3))"},
    "drawn for each epoch": {
        "before": "data = X * FOLD",
        "first": "loader = DataLoader(data[torch.randperm(12)[:9]], 3)",
    },
    "augmented": {
        "before": AUGMENTED + "loader = DataLoader(Augmented(), 3)",
        "top": "x = x['image']",
    },
    "in workers": {
        "before": AUGMENTED + "loader = DataLoader(Augmented(), 3, num_workers=1)",
        "top": "x = x['image']",
    },
}


@pytest.mark.parametrize(
    "stop", [{"dies_at": (1, 0)}, {"dies_at": (2, 2)}, {"EPOCHS": 1}, {"EPOCHS": 3}]
)
@pytest.mark.parametrize("data", DATA)
def test_other_data_is_refused_and_the_same_data_is_not(data, stop):
    cell = make_cell(**DATA[data])
    with contextlib.suppress(Killed):
        run_cell(cell, **{"FOLD": 1, "EPOCHS": 3, **stop})
    with pytest.raises(XlaMagicsError, match=r"other data.*accept=\['data'\]"):
        run_cell(cell, FOLD=2, EPOCHS=3)
    assert run_cell(cell, FOLD=1, EPOCHS=3, LR=0.01)
    assert run_cell(cell, FOLD=2, EPOCHS=4, ACCEPT="data") == run_cell(cell, FOLD=2, EPOCHS=4)


def test_another_host_s_rounding_is_not_other_data():
    cell = make_cell(before="loader = DataLoader(X * N, 3)")
    kill(cell, N=1)
    assert run_cell(cell, N=1 + 1e-6)


STOP_EARLY = {"before": "bad = 0", "last": "bad += 1\nif bad >= N:\n    print('done')\n    break"}
BREAKS = {
    "early stopping": STOP_EARLY,
    "before an epoch": {"first": "if epoch == N: break"},
    "before a step": {"top": "if run.step == 3 * N: break", "last": "if run.step == 3 * N: break"},
    "after a step": {
        "before": "n = 0",
        "each": "n += 1\nif n >= 3 * N: break",
        "last": "if n >= 3 * N: break",
    },
}


@pytest.mark.parametrize("in_a_function", [False, True])
@pytest.mark.parametrize("lines", BREAKS)
def test_a_break_saves_and_finishes_the_run_until_its_limit_is_raised(lines, in_a_function, capsys):
    cell = make_cell(in_a_function, **BREAKS[lines]).replace("may_die(epoch, run.batch)", "")
    first = run_cell(cell, N=2)
    assert Checkpoint.read("ckpt")["model"]["1.bias"].tolist() == first[0]["1.bias"][1]
    assert run_cell(cell, N=2) == run_cell(cell, N=2, LR=0.5) == first
    assert "already finished" in capsys.readouterr().err
    assert run_cell(cell, N=3) == unbroken(cell, N=3)


def test_more_epochs_extend_a_run_that_a_break_has_finished():
    cell, kernel = make_cell(last="if epoch == 1: break"), new_kernel()
    run_cell(cell, kernel)
    assert kernel.run.is_finished
    assert run_cell(cell, EPOCHS=5) == unbroken(make_cell(), EPOCHS=5)


def test_a_break_out_of_the_batches_is_saved_at_its_epoch_s_end():
    cell = make_cell(top="if run.batch == 2: break").replace("may_die(epoch, run.batch)", "")
    with pytest.raises(AssertionError):
        run_cell(cell.replace("):\n    pass", "):\n    assert epoch < 1", 1))
    assert Checkpoint.read("ckpt") and run_cell(cell) == unbroken(cell)


def test_a_data_set_of_an_earlier_cell_that_the_loop_changes_is_not_other_data():
    kernel, lines = new_kernel(), {"first": "loader.dataset.scale = epoch + 2"}
    data = """
        class Scaled(TensorDataset):
            def __getitem__(self, index):
                return self.tensors[0][index] / self.scale
        if "data" not in globals():
            data = Scaled(X)
            data.scale = 1
        loader = DataLoader(data, 3)
    """
    kill(cell := make_cell(before=data, **lines), kernel=kernel)
    assert run_cell(cell, kernel) == unbroken(cell)


def test_a_removed_break_lets_the_run_go_on():
    run_cell(make_cell(last="if epoch == 1: break"))
    assert run_cell(make_cell()) == unbroken(make_cell())


def test_a_break_that_has_set_a_flag_cannot_be_moved_silently():
    lines = {"before": "done = False", "last": "if done: break"}
    cell = make_cell(each="if run.step >= N:\n    done = True\n    break", **lines)
    assert run_cell(cell, N=5) == run_cell(cell, N=5)
    with pytest.raises(XlaMagicsError, match=r"what ended it, `run\.step >= N`"):
        run_cell(cell, N=9)


ALONE = """
answer = []
run = Checkpoint(FOLDER, values={{"seen": answer}})
{}
"""


@pytest.mark.parametrize(
    "loop",
    [
        "for x in run.batches(range(9)):\n    if x == N: break\n    answer.append(x)",
        "from tqdm import tqdm\n"
        "for x in tqdm(run.batches(range(9))):\n    answer.append(x)\n    if x == N - 1: break",
        "def f():\n    for x in run.batches(range(9)):\n        if x == N: return 1\n"
        "        answer.append(x)\nf()",
        "for x in itertools.islice(run.batches(range(9)), N): answer.append(x)",
        "for _, x in zip(range(N), run.batches(range(9))): answer.append(x)",
    ],
)
def test_leaving_the_batches_saves(loop):
    if "tqdm" in loop:
        pytest.importorskip("tqdm")
    cell = ALONE.format(loop)
    assert run_cell(cell, N=3) == Checkpoint.read("ckpt")["values"]["seen"] == [0, 1, 2]
    assert run_cell(cell, N=3) == [0, 1, 2]
    if "if x" in loop:
        assert run_cell(cell, N=5) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "last",
    [
        "if epoch == 1 and N: 1 / 0",
        "try: 1 / (epoch - N or not N)\nexcept ZeroDivisionError: break",
        "elapsed = time.time() - began\nif epoch == 1 and elapsed * N > 0: break",
    ],
)
def test_an_error_or_the_user_s_own_clock_does_not_finish_the_run(last):
    cell = make_cell(before="began = time.time(); N = STOPS.pop()", last=last)
    try:
        run_cell(cell, STOPS=[1])
    except ZeroDivisionError:
        assert "1 / 0" in last
    assert run_cell(cell, STOPS=[0]) == unbroken(make_cell())


def test_a_loop_whose_break_cannot_be_seen_is_told_so(capsys):
    run_cell(ALONE.format("bar = enumerate(run.batches([1]))\nfor x in bar: break\ndel bar"))
    assert "because `bar` keeps the loop open" in capsys.readouterr().err
