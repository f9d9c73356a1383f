"""Lightning, Accelerate and transformers run as users type them, on cores that are started."""

import pytest

DATA = """
torch.manual_seed(0)
DATA = TensorDataset(torch.arange(32.0)[:, None].expand(32, 4) / 32, torch.randn(32, 1))
seen = []
"""
LIGHTNING = """
import lightning as L
class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)
    def training_step(self, batch, index):
        seen.extend(batch[0][:, 0].tolist())
        loss = F.mse_loss(self.layer(batch[0]), batch[1])
        self.log("loss", loss, sync_dist=True)
        return loss
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
"""
TRANSFORMERS = """
from transformers import Trainer, TrainingArguments
class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)
    def forward(self, x, labels):
        seen.extend(x[:, 0].tolist())
        return {"loss": F.mse_loss(self.layer(x).float(), labels)}
"""
# The notebook's definitions, the cell, and its setting for each precision.
FRAMEWORKS = {
    "lightning": (
        LIGHTNING,
        """
        model = Module()
        start = model.layer.weight.tolist()
        trainer = L.Trainer(accelerator="tpu", max_epochs=1, precision={!r})
        trainer.fit(model, DataLoader(DATA, 4))
        layer = model.layer
        """,
        ("32-true", "bf16-true"),
    ),
    "accelerate": (
        "from accelerate import Accelerator",
        """
        accelerator = Accelerator(mixed_precision={!r})
        layer = nn.Linear(4, 1)
        start = layer.weight.tolist()
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        model = nn.Sequential(layer)
        model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(DATA, 4))
        for x, y in loader:
            seen.extend(x[:, 0].tolist())
            optimizer.zero_grad()
            accelerator.backward(F.mse_loss(model(x), y))
            optimizer.step()
        """,
        ("no", "bf16"),
    ),
    "transformers": (
        TRANSFORMERS,
        """
        model = Regressor()
        start = model.layer.weight.tolist()
        arguments = TrainingArguments(
            "out", per_device_train_batch_size=4, num_train_epochs=1, learning_rate=0.1, bf16={}
        )
        rows = [dict(x=x, labels=y) for x, y in DATA]
        trainer = Trainer(model, arguments, train_dataset=rows)
        trainer.train()
        layer = model.layer
        """,
        (False, True),
    ),
}
RECORD_PRECISION = """
hook = nn.modules.module.register_module_forward_hook(
    lambda module, _, output: dtypes.add(str(output.dtype)) if type(module) is nn.Linear else None
)
"""


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_replicas_see_different_data_and_end_equal_in_each_precision(nb, name):
    definitions, cell, (full, half) = FRAMEWORKS[name]
    nb.run(DATA + definitions)
    nb.step("dtypes = set()" + RECORD_PRECISION)
    pids = nb.core_pids()
    for setting, dtype in ((full, "float32"), (half, "bfloat16"), (full, "float32")):
        nb.step("seen, dtypes = [], set()")
        nb.step(cell.format(setting))
        findings = nb.value("[finding.kind for finding in xla_magics.last_run().findings]")
        first, second = nb.on_cores("seen, start, layer.weight.float().tolist(), dtypes")
        assert len(first[0]) == len(second[0]) == 16 and len({*first[0], *second[0]}) == 32
        assert first[2] == second[2] != first[1]
        assert first[3] == {f"torch.{dtype}"}
        assert findings == []
    assert nb.core_pids() == pids


def test_accelerate_prepares_the_notebook_s_model_again_after_a_crash(nb):
    nb.run("from accelerate import Accelerator\nmodel = nn.Sequential(nn.Linear(4, 1))")
    cell = """
        seen = []
        with model[0].register_forward_hook(lambda *call: seen.append(call[2].itemsize)):
            Accelerator(mixed_precision="bf16").prepare(model)(torch.ones(4).to(device))
    """
    for _ in range(2):
        nb.step(cell, "--out seen")
        assert nb.value("seen") == [[2], [2]]
        nb.failing_step("os.kill(os.getpid(), 9)")


@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        ("lightning", ["accumulate_grad_batches", "precision="]),
        ("transformers", ["per_device_train_batch_size", "gradient_accumulation_steps", "bf16"]),
    ],
)
def test_advice_speaks_the_framework_in_use(nb, name, phrases):
    definitions, cell, (full, _) = FRAMEWORKS[name]
    nb.run(DATA + definitions)
    nb.run("""
        class seen:
            def extend(values):
                raise ValueError("Ran out of memory in memory space hbm. Used 20G of 15.75G hbm.")
    """)
    text = nb.failing_step(cell.format(full)).text
    assert [phrase for phrase in phrases if phrase not in text] == []


@pytest.fixture(params=FRAMEWORKS)
def long_training(nb, request):
    definitions, cell, (full, _) = FRAMEWORKS[request.param]
    nb.run(DATA + definitions + "\nDATA = TensorDataset(torch.ones(999, 4), torch.ones(999, 1))")
    return cell.format(full)


def test_fit_judges_a_framework_s_cell(nb, long_training):
    nb.fit(long_training)
    assert nb.value("fit.fits, fit.split.weights") == (True, 20)


def test_tpu_cores_is_still_understood(nb):
    nb.run(DATA + LIGHTNING)
    nb.step(
        "trainer = L.Trainer(tpu_cores=8, max_steps=1)\ntrainer.fit(Module(), DataLoader(DATA))"
    )
    assert nb.on_cores("trainer.world_size, trainer.global_rank") == [(2, 0), (2, 1)]


def test_accelerate_knows_its_local_rank_without_the_variable(nb):
    nb.step("import accelerate\nstate = accelerate.PartialState()")
    facts = "state.local_process_index, state.is_local_main_process, 'LOCAL_RANK' in os.environ"
    assert nb.on_cores(facts) == [(0, True, False), (1, False, False)]
