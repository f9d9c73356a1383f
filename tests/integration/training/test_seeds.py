"""Weights and splits agree across cores; dropout and augmentation do not."""

import pytest
from kernel import IMPORTS, Kernel

NOISE = """
class Noise(Dataset):
    def __len__(self):
        return 4
    def __getitem__(self, index):
        return torch.tensor([torch.rand(()).item(), np.random.rand(), random.random()])
"""
FOLDS = """
folds, masks = [], []
for fold in range(2):
    model = nn.Linear(4, 4).to(device)
    folds.append(model.weight.tolist())
    for x in pl.MpDeviceLoader(DataLoader(Noise(), 2), device):
        masks.append(F.dropout(torch.ones(64, device=device)).tolist())
"""


def test_every_fold_starts_equal_on_all_cores_and_dropout_differs(nb):
    nb.run(NOISE)
    nb.step(FOLDS, "--out folds,masks")
    folds, masks = nb.value("folds, masks")
    assert folds[0] == folds[1]
    assert folds[0][0] != folds[0][1]
    assert all(a != b for a, b in zip(*masks, strict=True))


def test_a_seed_in_the_notebook_repeats_the_run_and_no_seed_does_not(nb):
    nb.run(NOISE)
    runs = []
    for setup in ("torch.manual_seed(1)", "torch.manual_seed(1)", "pass"):
        nb.run(setup)
        nb.step(FOLDS, "--out folds,masks")
        runs.append(nb.value("folds, masks"))
    assert runs[0] == runs[1]
    assert runs[2][0] != runs[1][0] and runs[2][1] != runs[1][1]


def test_a_cell_that_draws_only_on_the_device_leaves_the_notebook_s_draws_alone(nb):
    draws = "torch.rand(1).item(), np.random.rand(), random.random()"
    seeds = "torch.manual_seed(0); np.random.seed(0); random.seed(0);"
    nb.run(seeds)
    expected = nb.value(draws)
    nb.run(seeds)
    first, second = (nb.on_cores("torch.rand(4, device=device).tolist()") for _ in range(2))
    assert first != second and nb.value(draws) == expected


def test_a_seed_in_the_cell_leaves_dropout_different(nb):
    nb.step("torch.manual_seed(0)\nmask = F.dropout(torch.ones(64, device=device))", "--out mask")
    assert not nb.value("torch.equal(*mask)")


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("wrap", ["{}", "pl.MpDeviceLoader({}, device)"])
def test_augmentation_differs_by_core_and_by_epoch(nb, workers, wrap):
    nb.run(NOISE)
    loader = wrap.format(f"DataLoader(Noise(), 2, num_workers={workers})")
    nb.step(
        f"""
        drawn = [v for _ in range(2) for batch in {loader} for v in batch.cpu().flatten().tolist()]
        split = torch.utils.data.random_split(range(50), [25, 25])[0].indices
        """,
        "--out drawn,split",
    )
    drawn, split = nb.value("drawn, split")
    assert len({*drawn[0], *drawn[1]}) == 2 * 2 * 4 * 3
    assert split[0] == split[1]


@pytest.mark.parametrize("workers", [0, 1])
def test_an_albumentations_pipeline_from_the_notebook_differs_by_core(nb, workers):
    nb.run("""
        import albumentations as A
        pipeline = A.Compose([A.RandomBrightnessContrast(p=1)], seed=3)
        class Images(Dataset):
            def __len__(self):
                return 4
            def __getitem__(self, index):
                return pipeline(image=np.full((4, 4, 3), 0.5, np.float32))["image"].mean()
    """)
    drawn = nb.on_cores(f"[x.item() for x in DataLoader(Images(), num_workers={workers})]")
    assert len({*drawn[0], *drawn[1]}) == 8


SEVERAL = """[
    torch.randn(4), torch.randn_like(torch.ones(4)), torch.randint(999, (4,)), torch.randperm(20),
    torch.ones(40).bernoulli(0.5), torch.normal(torch.ones(4), 1), torch.ones(99).multinomial(4),
    torch.distributions.Beta(1.0, 1.0).sample((4,)), torch.poisson(torch.full((9,), 99.0)),
]"""
SHARED = """[
    torch.rand(1), torch.ones(99).multinomial(1), torch.distributions.Beta(1.0, 1.0).sample(),
    nn.Linear(4, 4).weight, nn.Linear(4, 4, device=device).weight, Token().weight,
    *DataLoader(range(20), 20, sampler=torch.utils.data.SubsetRandomSampler(range(20))),
    torch.tensor(torch.utils.data.random_split(range(50), [25, 25])[0].indices),
]"""
DRAWS = f"""
import itertools, tqdm
class Token(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4))
def draw():
    return [[each.tolist() for each in drawn] for drawn in ({SEVERAL}, {SHARED})]
def forever(loader):
    while True:
        yield from loader
"""


@pytest.mark.parametrize(
    "loop",
    [
        "for x in pl.MpDeviceLoader(DataLoader(range(3), num_workers=1), device):",
        "for step, x in enumerate(tqdm.tqdm(DataLoader(range(3)), disable=True)):",
        "for step, x in zip(range(5), itertools.cycle(DataLoader(range(2)))):",
        "batches = forever(DataLoader(range(9)))\nfor step in range(3):\n    x = next(batches)",
        "for x in xla_magics.Checkpoint(f'ckpt{os.getppid()}', values={}).batches([1, 2]):",
    ],
)
def test_in_a_loop_over_batches_only_draws_of_several_elements_differ(nb, loop):
    nb.run(DRAWS)
    nb.step(f"before = draw()\n{loop}\n    inside = draw()\nafter = draw()")
    first, second = nb.on_cores("before, after, inside[1], inside[0]")
    assert first[:3] == second[:3]
    assert all(a != b for a, b in zip(first[3], second[3], strict=True))


def test_so_do_those_in_a_trainer_s_step(nb):
    nb.step("""
        import lightning
        class Generator(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer, self.drawn = nn.Linear(2, 1), []
            def training_step(self, batch):
                self.drawn.append(torch.randn(2).tolist())
                return self.layer(batch).sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())
        trainer = lightning.Trainer(
            accelerator="tpu", max_epochs=1, logger=False, enable_checkpointing=False
        )
        trainer.fit(model := Generator(), DataLoader(torch.ones(8, 2), 2, num_workers=1))
        after = torch.randn(2).tolist()
    """)
    (first, after), (second, theirs) = nb.on_cores("model.drawn, after")
    assert first[0] != second[0] and first[1] != second[1] and after == theirs


def test_splits_agree_while_an_iterator_is_kept(nb):
    nb.run(NOISE + "from random import sample")
    nb.step(
        """
        batches = iter(pl.MpDeviceLoader(DataLoader(Noise()), device))
        split = lambda: torch.utils.data.random_split(range(50), [25, 25])[0].indices
        next(batches)
        splits = [np.random.permutation(50).tolist(), sample(range(50), 9), split()]
        for x in batches:
            splits.append(split())
        """,
        "--out splits",
    )
    assert nb.value("splits[0] == splits[1], len(splits[0])") == (True, 6)


def test_a_thread_of_the_user_s_fetches_after_a_model_is_built(nb):
    nb.run(NOISE + "from concurrent.futures import ThreadPoolExecutor")
    nb.step(
        """
        batches, weights = iter(DataLoader(Noise())), []
        with ThreadPoolExecutor(1) as pool:
            for _ in range(2):
                weights.append(nn.Linear(4, 4).weight.tolist())
                pool.submit(next, batches).result()
        """,
        "--out weights --timeout 20",
    )
    assert nb.value("weights[0] == weights[1]")


def test_two_devices_in_one_process_keep_their_own_names_and_seeds(tmp_path):
    with Kernel(tmp_path, XLA_MAGICS_THREADS="1") as nb:
        nb.run(IMPORTS + NOISE + "class Who:\n    def am_i(self):\n        return rank")
        nb.step(FOLDS + "who = Who().am_i(), os.getpid(), str(device)", "--out folds,masks,who")
        folds, masks, who = nb.value("folds, masks, who")
        pid = who[0][1]
        assert who == [(0, pid, "xla:0"), (1, pid, "xla:1")]
        assert folds[0] == folds[1] and masks[0] != masks[1]
        output = nb.step("print('I am', rank)", "--show all")
        assert "[rank 0] I am 0" in output.stdout and "[rank 1] I am 1" in output.stdout
        assert "ZeroDivisionError on rank 1" in nb.failing_step("1 / (rank - 1)").error
        stopped = nb.failing_step("while True:\n    time.sleep(0.01)", "--timeout 1")
        assert "keep their variables" in stopped.error
        assert nb.on_cores("who[0]") == [0, 1]
        first, second = nb.on_cores("[torch.randn(2).tolist() for x in DataLoader([0])]")
        assert first != second
        nb.step("built = nn.Linear(2, 2).to(device); built.place = device")
        assert nb.value("built.weight.is_cpu, built.place.type") == (True, "cpu")
