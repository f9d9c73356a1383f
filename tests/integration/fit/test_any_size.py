"""No weights are made, loaded or copied, and a sharded model is counted as it is sharded."""

import pytest
from kernel import most_held

from xla_magics.base.flags import RunFlags
from xla_magics.fit.process_limits import ProcessLimits
from xla_magics.source.named_variable import Variable

GIB = 2**30
LITTLE_RAM = 1.5 * GIB
CONFIG = """
import transformers
config = transformers.LlamaConfig(
    vocab_size=128000, hidden_size=4096, num_hidden_layers=1, dtype="bfloat16", use_cache=False
)
config.save_pretrained("llama")
"""
LLAMA_BYTES = 2 * (2 * 128000 * 4096 + 4 * 4096**2 + 3 * 4096 * 11008 + 3 * 4096)
STEPS = """
optimizer = torch.optim.AdamW(weight for weight in model.parameters() if weight.requires_grad)
for step in range(1000):
    {loss}.backward()
    optimizer.step()
    optimizer.zero_grad()
    torch_xla.sync()
"""
ON_TOKENS = STEPS.format(loss="model(torch.ones(1, 8, dtype=int).to(device)).logits.sum()")
AUTO = "transformers.AutoModelForCausalLM"
LANGUAGE_MODELS = {
    "constructor": "model = transformers.LlamaForCausalLM(config).bfloat16().to(device)",
    "from_config": f"model = {AUTO}.from_config(config).to(device)",
    "meta": f"with torch.device('meta'):\n  model = {AUTO}.from_config(config)\n"
    "model.to_empty(device=device)",
    "from_pretrained, peft": f"import peft\nmodel = {AUTO}.from_pretrained('llama')\n"
    "model = peft.get_peft_model(model, peft.LoraConfig(target_modules=['q_proj'])).to(device)",
}


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_a_language_model_is_built_as_shapes(ask, name):
    ask.run(CONFIG)
    fit = ask.fit(LANGUAGE_MODELS[name] + ON_TOKENS, ProcessLimits(LITTLE_RAM))
    assert fit.split.weights == pytest.approx(LLAMA_BYTES, rel=0.001) and fit.not_reached == ()


def test_deterministic_mode_makes_no_weights_either(ask):
    ask.run(CONFIG)
    cell = "torch.use_deterministic_algorithms(True)\n" + LANGUAGE_MODELS["constructor"]
    capture = ask.trace(cell + ON_TOKENS, ProcessLimits(LITTLE_RAM))
    assert most_held(capture, "weights") == pytest.approx(LLAMA_BYTES, rel=0.001)


SAVED_AND_LOADED = f"""{LANGUAGE_MODELS["from_config"]}{ON_TOKENS}
xm.save(model.state_dict(), "best.pt")
model.load_state_dict(torch.load("best.pt"))
model.cpu().save_pretrained("tuned")
from safetensors.torch import load_file
model.load_state_dict(load_file("tuned/model.safetensors"))
{AUTO}.from_pretrained("tuned").to(device)(torch.ones(1, 9, dtype=int).to(device)).logits.cpu()
"""


def test_a_checkpoint_is_saved_and_loaded_as_shapes(ask, tmp_path):
    ask.run(CONFIG)
    fit = ask.fit(SAVED_AND_LOADED, ProcessLimits(LITTLE_RAM))
    assert [phase.name.split()[0] for phase in fit.phases] == ["training", "inference"]
    assert fit.not_reached == ()
    assert [path.name for path in tmp_path.iterdir()] == ["llama"]


@pytest.mark.parametrize(
    "model",
    [
        "timm.create_model('resnet18', pretrained=True)",
        "torchvision.models.resnet18(weights='DEFAULT')",
    ],
)
def test_pretrained_image_models_download_nothing(ask, model, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for name in ("HF_HOME", "TORCH_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "empty"))
    offline = "import socket, timm, torchvision\nsocket.getaddrinfo = None\n"
    loop = STEPS.format(loss="model(torch.ones(2, 3, 32, 32).to(device)).sum()")
    capture = ask.trace(f"{offline}model = {model}.to(device){loop}")
    assert capture.graphs[0].holdings.trainable == 4 * 11_689_512


@pytest.fixture
def uses_a_held_model(ask):
    ask.run("model = nn.Linear(2**15, 2**14, device='meta').to_empty(device='cpu')")
    ask.run("best = model.state_dict()")
    loop = STEPS.format(loss="model(torch.ones(2, 2**15).to(device)).sum()")
    shared = "sum(map(os.path.getsize, filter(os.path.isfile, glob.glob('/proc/self/fd/*'))))"
    return f"import glob\nassert {shared} < 2**24\nmodel.to(device).load_state_dict(best){loop}"


def test_the_notebook_s_model_is_not_copied(ask, uses_a_held_model):
    assert ask.fit(uses_a_held_model, ProcessLimits(LITTLE_RAM)).split.weights == 2 * GIB + 2**16


SHARDED = """
import torch_xla.distributed.spmd as xs
with torch.device("meta"):
    model = nn.Sequential(*(nn.Linear(8192, 8192, bias=False) for _ in range(4)))
model{move}
for layer in model[{first}:]:
    xs.mark_sharding(layer.weight, mesh, ("data", None))
model[2].requires_grad_(False)
rows = xs.ShardingSpec(mesh, ("data", None)) if {shards_inputs} else None
optimizer = torch.optim.AdamW(model.parameters())
loader = DataLoader(torch.ones(1, 8192).expand(10**7, -1), BATCH)
for x in pl.MpDeviceLoader(loader, device, input_sharding=rows):
    model(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
LAYER_BYTES = 4 * 8192**2
MOVES = [".to_empty(device=device)", ".to_empty(device='cpu').to(device)"]


@pytest.mark.parametrize("move", MOVES)
def test_the_steady_step_has_its_optimizer_s_state_sharded(ask, move):
    ask.run("BATCH = 16")
    fit = ask.fit(SHARDED.format(move=move, first=0, shards_inputs=True), flags=RunFlags(spmd=True))
    assert (fit.split.weights, fit.split.optimizer) == (4 * LAYER_BYTES / 8, 6 * LAYER_BYTES / 8)
    assert fit.split.other < LAYER_BYTES / 8 and fit.caveats == ()
    assert fit.split.temporaries < 2 * LAYER_BYTES and "(rough estimate)" in repr(fit)


def test_what_is_left_unsharded_is_named(ask):
    ask.run("BATCH = 16")
    cell = SHARDED.format(move=".to_empty(device=device)", first=1, shards_inputs=False)
    weights, inputs = ask.trace(cell, flags=RunFlags(spmd=True)).caveats
    assert "`0.weight` (256 MiB)." in weights and "[16, 8192]" in inputs


SPLIT_ROWS = """
import torch_xla.distributed.spmd as xs
x = torch.ones(BATCH, 1).to(device)
xs.mark_sharding(x, mesh, ("data", None))
y = x * torch.ones(2**30, device=device)
"""


def test_only_batches_that_the_cores_can_split_are_advised(ask):
    ask.run("BATCH = 100")
    fit = ask.fit(
        SPLIT_ROWS, flags=RunFlags(spmd=True), batch=Variable.parse("BATCH"), other_precision=False
    )
    assert fit.best_batch == 16 and all(each.batch % 8 == 0 for each in fit.candidates[1:])


def test_a_sharded_fine_tune_is_traced_with_an_eighth_of_its_weights(ask):
    cell = """\
import peft, transformers
config = transformers.LlamaConfig(hidden_size=1024, intermediate_size=4096, num_hidden_layers=2)
base = transformers.AutoModelForCausalLM.from_config(config)
base.gradient_checkpointing_enable()
model = xla_magics.shard(peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"])))
optimizer = torch.optim.AdamW(w for w in model.parameters() if w.requires_grad)
for ids in pl.MpDeviceLoader(DataLoader(torch.ones(800, 64, dtype=torch.long), 8), device):
    optimizer.zero_grad()
    model(ids, labels=ids, use_cache=False).loss.backward()
    optimizer.step()
model.save_pretrained("adapter")
"""
    capture = ask.trace(cell, flags=RunFlags(spmd=True))
    whole = 4 * (2 * 32000 * 1024 + 2 * (4 * 1024**2 + 3 * 1024 * 4096))
    training = next(graph for graph in capture.graphs if graph.phase.startswith("training"))
    assert training.holdings.weights == pytest.approx(whole / 8, rel=0.01)
    assert (capture.batch_shards, capture.ended) == (8, ()) and "opt-barrier" in training.opcodes
    assert not [caveat for caveat in capture.caveats if "sharded" in caveat]


def test_a_model_that_an_earlier_step_sharded_still_has_its_batches_split(nb):
    nb.run("model = nn.Linear(64, 64)")
    nb.step("xla_magics.shard(model)", "--spmd", cores=8)
    cell = "for x in pl.MpDeviceLoader(DataLoader(torch.ones(64, 64), 16), device): y = model(x)"
    assert nb.trace(cell, "--spmd").batch_shards == 8
