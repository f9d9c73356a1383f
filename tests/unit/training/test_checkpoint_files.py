"""A checkpoint in plain torch: its files, its refusals, and the loaders that it can resume."""

import collections
import json
import os
import pickle
import random
import resource
import signal

import albumentations
import numpy
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, Sampler

from xla_magics import Checkpoint, XlaMagicsError
from xla_magics.training.checkpoint import checkpoint, store

DATA = torch.arange(48.0).reshape(12, 4).cos()
FLIP = albumentations.Compose([albumentations.HorizontalFlip()])


class Killed(Exception):
    pass


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    new_cell()


def new_cell():
    checkpoint._unsupervised.clear()


def shuffled(batch=2):
    return DataLoader(DATA, batch, shuffle=True)


def train(folder="ckpt", loader=shuffled, dies_at=None, width=4, group=1, epochs=3, **options):
    """It saves wherever it may."""
    new_cell()
    torch.manual_seed(0), numpy.random.seed(0), random.seed(0)
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, width))
    optimizer, batches = torch.optim.Adam(model.parameters()), loader()
    run = Checkpoint(folder, model=model, optimizer=optimizer, **{"every": "0.000001s", **options})
    for epoch in run.epochs(epochs):
        for x in run.batches(batches):
            if (epoch, run.batch) == dies_at:
                raise Killed
            model(x.reshape(-1, 4) * random.random()).square().sum().backward()
            if (run.batch + 1) % group == 0:
                optimizer.step()
                optimizer.zero_grad()
    return model[1].weight.tolist()


def kill(**options):
    with pytest.raises(Killed):
        train(**{"dies_at": (1, 3), **options})


def files():
    return {path: path.read_bytes() for path in store.Path().rglob("*") if path.is_file()}


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return len(DATA)

    def __getitem__(self, index):
        return torch.tensor(FLIP(image=DATA[index].numpy()[None])["image"].copy())


class Stream(IterableDataset):
    def __iter__(self):
        return iter(DATA)


class Drawing(Sampler):
    def __init__(self):
        self.generator = random.Random()

    def __len__(self):
        return len(DATA)

    def __iter__(self):
        return iter(self.generator.sample(range(len(DATA)), len(DATA)))


LOADERS = {
    "shuffled": shuffled,
    "own generator": lambda: DataLoader(DATA, 2, True, generator=torch.Generator().manual_seed(1)),
    "albumentations": lambda: DataLoader(Augmented(), 2, shuffle=True),
    "persistent": lambda: DataLoader(Augmented(), 2, True, num_workers=1, persistent_workers=True),
    "unbatched": lambda: DataLoader(DATA, None, sampler=BatchSampler(RandomSampler(DATA), 2, True)),
    "collated": lambda: DataLoader(DATA, 2, collate_fn=lambda rows: rows[0] + torch.randn(4)),
    "list": lambda: [*DATA.split(2)],
}


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("dies_at", [(0, 1), (1, 0), (2, 5)])
def test_it_resumes_exactly(loader, dies_at, capsys):
    kill(loader=LOADERS[loader], dies_at=dies_at)
    assert train(loader=LOADERS[loader]) == train("whole", LOADERS[loader])
    said = capsys.readouterr().err
    assert f"(epoch {dies_at[0]}, batch {dies_at[1]})" in said and "may not equal" not in said


@pytest.mark.parametrize("dies_at", [(0, 5), (1, 0), (1, 2), (1, 5), (2, 1)])
def test_gradients_that_await_an_update_are_never_left_behind(dies_at):
    kill(group=4, dies_at=dies_at)
    assert train(group=4) == train("whole", group=4)


def test_each_epoch_and_each_batch_has_its_own_random_numbers():
    run, loader = Checkpoint("ckpt", values={}), LOADERS["collated"]()
    drawn = [(x[0].item(), random.random()) for _ in run.epochs(2) for x in run.batches(loader)]
    assert [len(set(column)) for column in zip(*drawn, strict=True)] == [12, 12]


@pytest.mark.parametrize(
    ("loader", "why"),
    [
        (lambda: DataLoader(Stream(), 2), "its data set is iterable"),
        (lambda: DataLoader(DATA, 2, sampler=Drawing()), "a Random of its own"),
        (lambda: iter(DATA.split(2)), "no plain DataLoader"),
    ],
)
def test_it_says_at_the_start_where_it_cannot_be_exact(loader, why, capsys):
    kill(loader=loader, dies_at=(0, 0))
    assert why in capsys.readouterr().err


@pytest.mark.parametrize("name", ["rank0.pt", "checkpoint.json"])
@pytest.mark.parametrize("damage", ["cut", "flip", "delete"])
def test_a_damaged_save_gives_way_to_the_one_before(name, damage, capsys):
    kill()
    path = max(store.Path("ckpt").iterdir()) / name
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content[: len(content) // 2] if damage == "cut" else content)
    if damage == "delete":
        path.unlink()
    assert train() == train("whole")
    assert "is damaged, so the save before" in capsys.readouterr().err


def test_with_every_save_damaged_it_does_not_start_anew():
    kill()
    for path in store.Path("ckpt").glob("*/rank0.pt"):
        path.write_bytes(b"")
    before = files()
    with pytest.raises(XlaMagicsError, match=r"Every save in .*ckpt is damaged"):
        train()
    assert files() == before


@pytest.mark.parametrize("where", ["write", "commit"])
def test_a_kill_during_a_save_leaves_the_one_before(where, monkeypatch):
    kill()
    with monkeypatch.context() as patch:
        patch.setattr(store, "_flush" if where == "write" else "commit", lambda *_: kill_now())
        kill(dies_at=None)
    assert train() == train("whole")
    assert len(os.listdir("ckpt")) == 2


def kill_now():
    raise Killed


def test_a_full_disk_is_said_and_the_training_goes_on(capsys):
    kill(width=999)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        weights = train(width=999)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert (
        "ckpt was not saved: File too large. The save of step 9 stands" in capsys.readouterr().err
    )
    assert len(os.listdir("ckpt")) == 1 and train(width=999) == weights


def test_weights_that_are_nan_never_replace_a_good_save(capsys):
    model = torch.nn.Linear(1, 1)
    for epoch in Checkpoint("ckpt", model=model).epochs(4):
        model.bias.data.fill_(torch.nan if epoch else 7)
    assert "`model` has weights that are NaN" in capsys.readouterr().err
    assert Checkpoint.read("ckpt")["model"]["bias"] == 7


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"width": 5}, r"`1.weight` was torch.float32 \[4, 4\], and is now torch.float32 \[5, 4\]"),
        ({"loader": lambda: shuffled(3)}, "6 batches of 2, and now 4 batches of 3"),
        ({"best": {}}, "holds `model` and `optimizer`, and this Checkpoint has"),
    ],
)
@pytest.mark.parametrize("dies_at", [(1, 0), (1, 3)])
def test_another_run_is_refused_and_changes_nothing(change, phrase, dies_at):
    kill(dies_at=dies_at)
    before = files()
    with pytest.raises(XlaMagicsError, match=phrase):
        train(**change)
    assert files() == before


def test_a_second_fold_cannot_pass_for_the_first(capsys):
    run = Checkpoint("ckpt", values={})
    assert [*run.epochs(2)] == [0, 1]
    for again in (lambda: Checkpoint("./ckpt/", values={}), lambda: [*run.epochs(2)]):
        with pytest.raises(XlaMagicsError, match="a second fold would pass for the first"):
            again()
    new_cell()
    assert not [*run.epochs(2)] and run.is_finished
    assert "The run in ckpt is already finished" in capsys.readouterr().err
    new_cell()
    assert [*Checkpoint("ckpt", values={}).epochs(3)] == [2]


def test_resume_from_must_hold_a_checkpoint_and_gives_way_to_the_folder():
    with pytest.raises(XlaMagicsError, match=r"no checkpoint in .*missing"):
        train(resume_from="missing")
    kill(folder="earlier")
    kill(dies_at=(2, 2), resume_from="earlier")
    assert train(dies_at=(1, 4), resume_from="earlier") == train("whole")


def test_a_plain_dict_keeps_ordinary_values():
    history = collections.defaultdict(list, loss=[numpy.float32(1), 2])
    kept = {"best": -numpy.inf, "history": history, "oof": numpy.eye(2), 3: ("a", None, {1})}
    assert [*Checkpoint("ckpt", values=kept).epochs(1)] == [0]
    new_cell()
    Checkpoint("ckpt", values=(restored := {}), scheduler=None)
    assert repr(restored) == repr(kept)
    new_cell()
    Checkpoint("ckpt", values={"oof": (oof := numpy.zeros((2, 2)))})
    assert oof.tolist() == [[1, 0], [0, 1]]


def test_an_epoch_whose_stop_was_caught_does_not_count_as_done():
    def stopped():
        raise KeyboardInterrupt
        yield

    run = Checkpoint("ckpt", values={})
    for _ in run.epochs(3):
        with pytest.raises(KeyboardInterrupt):
            next(iter(run.batches(stopped())))
    assert not (run.is_finished or os.listdir("ckpt"))


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({}, "needs what to save"),
        ({"best": 0.5}, "cannot restore `best`, a float"),
        ({"values": {"file": store.Path()}}, "cannot keep `values`: it holds a `PosixPath`"),
        ({"values": {}, "every": "often"}, "`every` needs a time"),
    ],
)
def test_what_cannot_be_saved_is_refused_before_any_training(options, phrase):
    with pytest.raises(XlaMagicsError, match=phrase):
        Checkpoint("ckpt", **options)
    assert not os.listdir()


class Command:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def write_by_hand(stream, version=1, extra=None):
    """Version 1, as every later release must read it."""
    position = {"roots": (1, 2, 3), "epoch": 1, "passes": 0, "batch": 0, "step": 5, "loaders": {}}
    states = {"values": torch.frombuffer(bytearray(stream), dtype=torch.uint8)}
    record = {"position": position, "states": states, "layouts": {"values": {"its kind": "dict"}}}
    (save := store.Path("ckpt/save-000001")).mkdir(parents=True)
    torch.save({"record": record, "tensors": {"k": extra or torch.ones(2)}}, save / "rank0.pt")
    digest = store.xxhash.xxh3_128_hexdigest((save / "rank0.pt").read_bytes())
    index = {"format": "xla_magics.checkpoint", "version": version, "digests": [digest]}
    (save / "checkpoint.json").write_text(json.dumps(index))


def test_version_1_opens():
    write_by_hand(b"\x80\x04}\x8c\x01w\x8c\x06tensor\x8c\x01kN\x87Qs.")
    run = Checkpoint("ckpt", values=(values := {}))
    assert values["w"].tolist() == [1, 1] and run.step == 5 and [*run.epochs(2)] == [1]


def test_a_later_version_is_refused():
    write_by_hand(pickle.dumps({}), version=3)
    with pytest.raises(XlaMagicsError, match=r"version 3.*Upgrade"):
        Checkpoint("ckpt", values={})


@pytest.mark.parametrize("is_in_a_state", [True, False])
def test_loading_runs_no_code_from_the_file(is_in_a_state):
    write_by_hand(pickle.dumps({"a": Command()}), extra=None if is_in_a_state else Command())
    with pytest.raises(XlaMagicsError, match="only code could load"):
        Checkpoint("ckpt", values={})
    assert not os.path.exists("ran")


def test_a_pass_that_is_closed_long_after_its_loop_seeds_nothing():
    run = Checkpoint("ckpt", model=torch.nn.Linear(1, 1))
    with pytest.raises(Killed):
        for _ in run.epochs(1):
            bar = enumerate(run.batches(shuffled()))
            for _ in bar:
                raise Killed
    torch.manual_seed(7)
    del bar
    assert torch.initial_seed() == 7
