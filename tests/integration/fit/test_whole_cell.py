"""Every phase of a cell is judged, and what was not reached is named."""

import dataclasses

import pytest

from xla_magics.fit.hlo.tpu_compiler import stages
from xla_magics.source.named_variable import Variable

GIB = 2**30
NOTEBOOK = """
class Attend(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(8, 128)
    def forward(self, x):
        hidden = self.up(x)
        return ((hidden @ hidden.transpose(1, 2)).softmax(-1) @ hidden).mean((1, 2))

def batches(count, batch, length):
    return pl.MpDeviceLoader(DataLoader([torch.ones(length, 8)] * count * batch, batch), device)

def train(x):
    optimizer.zero_grad()
    model(x).sum().backward()
    xm.optimizer_step(optimizer)

@torch.no_grad()
def predict(length, count=500):
    return [model(x).cpu() for x in batches(count, 4, length)]
"""
START = "model = Attend().to(device)\noptimizer = torch.optim.AdamW(model.parameters())\n"
LOOP = "for x in batches(500, 4, 16):\n    train(x)\n"


@pytest.fixture
def ask(ask):
    ask.run(NOTEBOOK)
    return ask


def lengths(capture, kind):
    graphs = (graph for graph in capture.graphs if graph.phase.startswith(kind))
    return {shape[1] for graph in graphs for shape in graph.input_shapes[:1] if shape[1:]}


def test_prediction_after_training_decides_the_verdict(ask):
    fit = ask.fit(START + LOOP + "predictions = predict(65536)")
    training, prediction = fit.phases
    assert training.name == "training (cell line 5, in `train`)" and training.fits
    assert prediction.name == "inference (cell line 6, in `predict`)" and not prediction.fits
    assert (fit.fits, fit.needed_bytes, fit.not_reached) == (False, prediction.needed_bytes, ())
    assert "65536,65536" in fit.diagnosis.allocations[0].shape and fit.diagnosis.batch == 4
    assert "accumulation" not in [advice.action for advice in fit.diagnosis.advice]
    assert "in `predict`)" in repr(fit) and "of 500 at cell line 4" in repr(fit)


@pytest.mark.libtpu
def test_a_phase_that_the_compiler_rejects_does_not_cost_the_others(ask):
    call = "torch_xla._XLAC._xla_custom_call([x], 'none', [[2]], [x.dtype], False, '', 1, {})"
    fit = ask.fit(
        f"{START}{LOOP}torch_xla.sync()\nx = model(x)\ny = {call}", compiles=True, finish=True
    )
    assert [phase.fits for phase in fit.phases] == [True, None]
    assert "rejected" in fit.not_reached[0] and "as far as it was traced" in repr(fit)


LATER = {
    "an epoch's branch": """
for epoch in range(100):
    for x in batches(500, 4, 16):
        train(x)
    if epoch == 37:
        predict(99)
    if epoch > 100:
        predict(1000)
""",
    "a step's branch": """
from tqdm import tqdm
for step, x in enumerate(tqdm(batches(5000, 4, 16))):
    train(x)
    if step == 4321:
        predict(99)
""",
    "a counter's period": """
done = 0
while done < 10**9:
    train(torch.ones(4, 16, 8).to(device))
    torch_xla.sync()
    done += 1
    if done % 500 == 0:
        predict(99)
""",
    "a table of sizes": """
def run(epoch):
    predict([8, 8, 8, 8, 99, 8][epoch])
for epoch in range(6):
    for x in batches(500, 4, 16):
        train(x)
    run(epoch)
""",
    "a module of the user's": """
import engine
engine.loop(train, batches(10**4, 4, 16), 10**6)
predict(99)
""",
}


@pytest.mark.parametrize("name", LATER)
def test_later_passes_are_reached(ask, name, tmp_path, monkeypatch):
    loop = "def loop(f, data, n):\n  for _ in range(n):\n    for x in data:\n      f(x)\n"
    (tmp_path / "engine.py").write_text(loop)
    monkeypatch.syspath_prepend(tmp_path)
    capture = ask.trace(START + LATER[name])
    assert max(lengths(capture, "inference")) == 99 and lengths(capture, "training") == {16}
    assert capture.ended == capture.not_reached == ()


WITH_GAPS = """\
done = 0
for x in batches(500, 4, 16):
    train(x)
    done += 1
    if done == 400:
        predict(65536)
    if done % 10 == 0:
        print(done)
np.zeros(2000)[:] = torch.cat(predict(16))
predict(65536)
"""


def test_what_was_not_reached_stands_beside_the_verdict(ask):
    fit = ask.fit(START + WITH_GAPS)
    error, branch = fit.not_reached
    assert "cell line 12" in error and "ValueError" in error
    assert branch == "The branch `if done == 400` (cell line 8)."
    assert repr(fit).startswith("Fits on a v5e-8, as far as it was traced")
    assert "if done == 400" in repr(fit) and "if done == 400" in fit._repr_html_()


def test_what_is_pending_when_the_trace_ends_is_judged(ask):
    ending = "kept = model(torch.ones(2, 99, 8).to(device))\nos.system('true')"
    capture = ask.trace(START + LOOP + ending)
    assert lengths(capture, "inference") == {99} and "starts a program" in capture.ended[0]


@pytest.mark.parametrize(
    "source",
    [
        "pl.MpDeviceLoader(DataLoader(samples, 4, collate_fn=pad), device)",
        "DataLoader(samples, 4, collate_fn=pad)",
        "[pad(samples[n : n + 4]) for n in range(0, 1200, 4)]",
    ],
)
def test_the_longest_batch_is_judged(ask, source):
    ask.run("samples = [torch.ones({700: 900, 1100: 50}.get(n, 16), 8) for n in range(1200)]")
    ask.run("pad = lambda rows: nn.utils.rnn.pad_sequence(rows, batch_first=True)")
    capture = ask.trace(f"{START}for x in {source}:\n  train(x.to(device))\n  torch_xla.sync()")
    assert lengths(capture, "training") == {900}
    assert "all 300 were seen, in 3 shapes" in capture.caveats[0]


def test_a_slow_loader_is_read_for_a_bounded_time(ask):
    ask.run(
        "class Slow(Dataset):\n  def __len__(self): return 10**5\n"
        "  def __getitem__(self, n): time.sleep(0.01); return torch.ones(16 + n % 2, 8)"
    )
    capture = ask.trace(f"{START}for x in pl.MpDeviceLoader(DataLoader(Slow()), device): train(x)")
    assert "of 100,000 were seen" in capture.caveats[0]
    assert "one may be longer" in capture.not_reached[0]


PILING_UP = f"""{START}{LOOP}kept = []
with torch.no_grad():
    for x in batches(3000, 4, 4096):
        kept.append(model.up(x))
"""
PILE_BYTES = 3000 * 4 * 4096 * 128 * 4


def test_results_that_pile_up_decide_the_verdict(ask):
    fit = ask.fit(PILING_UP)
    assert fit.needed_bytes == pytest.approx(PILE_BYTES, rel=0.01)
    assert not fit.fits and "(estimate)" in fit.caveats[0]


def test_a_loop_over_layers_is_not_cut(ask):
    capture = ask.trace("""
layers = nn.ModuleList(nn.Linear(256, 256) for _ in range(40))
for layer in layers:
    layer.to(device)
    nn.init.zeros_(layer.bias)
    torch_xla.sync()
x = torch.ones(2, 256).to(device)
for layer in layers:
    x = layer(x)
    torch_xla.sync()
x.sum().backward()
""")
    assert capture.coverage == capture.ended == ()
    assert capture.graphs[-1].holdings.weights == 40 * 257 * 256 * 4


def test_a_search_goes_on_until_a_batch_fails(ask):
    ask.run("BATCH = 64")
    cell = START + "while True:\n  train(torch.randn(BATCH, 16, 8, device=device))\n"
    fit = ask.fit(cell + "  torch_xla.sync()", batch=Variable.parse("BATCH"), other_precision=False)
    failed = min(each.batch for each in fit.candidates if not each.within_margin)
    assert 8192 < fit.best_batch < failed <= 1.5 * fit.best_batch
    assert not any(each.is_final for each in fit.candidates) and "(vmem)" in repr(fit)


def test_a_search_ends_where_the_data_does(ask):
    ask.run("BATCH = 4")
    cell = START + "train(torch.ones(100, 16, 8)[:BATCH].reshape(1, -1, 8).to(device))"
    fit = ask.fit(cell, batch=Variable.parse("BATCH"), other_precision=False)
    assert fit.best_batch <= 256 and "the data may have run out" in " ".join(fit.notes)


@pytest.mark.libtpu
def test_a_close_verdict_whose_compile_outgrows_the_ram_is_too_close_to_call(ask, monkeypatch):
    monkeypatch.setattr(stages, "FINISHED", dataclasses.replace(stages.FINISHED, ram_limit=1))
    fit = ask.fit(
        "x = torch.ones(63000, 65536, device=device)\ntorch_xla.sync()\nx += 1", compiles=True
    )
    assert repr(fit).startswith("Too close to call") and "host RAM" in fit.caveats[0]


TRAINERS = {
    "lightning": """
import lightning as L
class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Attend()
    def training_step(self, x):
        return self.model(x).sum()
    def validation_step(self, x):
        self.log("loss", self.model(x).sum())
    def predict_step(self, x):
        return self.model(x).cpu()
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
loader = lambda length: DataLoader([torch.ones(length, 8)] * 5000, 8)
trainer, module = L.Trainer(accelerator="tpu", max_epochs=100, num_sanity_val_steps=0), Module()
trainer.fit(module, loader(16), loader(50))
trainer.predict(module, loader(99))
""",
    "transformers": """
import transformers as T
config = T.BertConfig(hidden_size=24, num_hidden_layers=1, intermediate_size=32)
rows = lambda length: [{"input_ids": [1] * length, "labels": 0}] * 5000
arguments = T.TrainingArguments("out", num_train_epochs=100, eval_strategy="steps", report_to=[])
model = T.BertForSequenceClassification(config)
trainer = T.Trainer(model, arguments, train_dataset=rows(16), eval_dataset=rows(50))
trainer.train()
trainer.predict(rows(99))
""",
}


@pytest.mark.parametrize("name", TRAINERS)
def test_a_trainer_evaluates_and_stops_and_the_cell_goes_on(ask, name):
    capture = ask.trace(TRAINERS[name])
    assert (lengths(capture, "training"), lengths(capture, "inference")) == ({16}, {50, 99})
    assert capture.ended == () and "later steps or epochs" in capture.not_reached[0]
