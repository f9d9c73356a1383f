"""A step cell beside ordinary ones, on real cores with data of their own."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

TWIN = Path(__file__).parents[4] / "shared" / "twin"
SETUP = """
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
model[2].weight = model[0].weight
optimizer = torch.optim.Adam(model.parameters(), 0.1)
losses, start = [], model[0].weight.tolist()
def train():
    model.to(device)
    for _ in range(2):
        optimizer.zero_grad()
        loss = model(torch.arange(8.0).view(2, 4).to(device).cos() * (rank + 1)).exp().mean()
        loss.backward()
        xm.optimizer_step(optimizer)
        torch_xla.sync()
        losses.append(loss.item())
def state():
    average = optimizer.state[model[0].weight]["exp_avg"]
    return [t.tolist() for t in (*model.state_dict().values(), average)]
"""


def test_replicas_come_home_and_go_back_after_a_crash(nb):
    nb.run(SETUP)
    nb.step("train(); seen = state()", "--out seen")
    assert nb.value("state() == seen[0] != seen[1], model[2].weight is model[0].weight") == (1, 1)
    assert "%tpu_pull losses" in nb.fail("%%time\nlen(losses)").error
    assert nb.run("model.eval()").stderr == ""
    assert "Gradients stay on the cores" in nb.run("model.zero_grad()").stderr
    nb.run("model.append(nn.Linear(4, 4)); optimizer.load_state_dict(optimizer.state_dict())")
    nb.step("model(torch.ones(2, 4, device=device)); model.train().bfloat16(); train = 0")
    error = nb.failing_step("model[0].bias.data += 1; os.kill(os.getpid(), 9)").error
    assert "`losses`" in error and "`model`" not in error
    output = nb.step(
        "seen = state(), str(model[3].bias.device), model[0].bias.itemsize", "--out seen"
    )
    assert "as they last came home" in output.stderr
    assert nb.value("seen == [(state(), 'xla:0', 2)] * 2")
    assert not nb.value("torch_xla._XLAC._xla_runtime_is_initialized()")


def test_a_python_error_and_a_stop_bring_the_training_home_too(nb):
    nb.run(SETUP)
    nb.failing_step("train(); 1 / 0")
    assert nb.value("optimizer.state[model[0].weight]['step'].item()") == 2
    nb.failing_step("while True: train()", "--timeout 2")
    assert nb.on_cores("state()")[0] == nb.value("state()")
    assert nb.value("optimizer.state[model[0].weight]['step'].item()") > 2


def test_independent_folds_and_sharded_wrappers_stay_on_the_cores(nb):
    nb.run(SETUP + "big = nn.Linear(4, 4); names = list(big.state_dict())")
    nb.step("train()", "--independent")
    assert "differs from core to core" in nb.fail("state()").error
    assert nb.value("get_ipython().user_ns['model'][0].weight.tolist() == start")
    nb.step("""
        from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel
        wrapped = XlaFullyShardedDataParallel(big.to(device))
    """)
    assert "sharding wrapper" in nb.fail("big.state_dict()").error
    assert nb.value("list(get_ipython().user_ns['big'].state_dict()) == names")


def test_under_spmd_a_sharded_model_comes_home_and_is_sharded_again(nb):
    nb.run(SETUP)
    sharding = "torch_xla._XLAC._get_xla_sharding_spec(model[0].weight)"
    shard = (
        "torch_xla.distributed.spmd.mark_sharding(model.to(device)[0].weight, mesh, ('data', None))"
    )
    nb.step(f"{shard}\ntrain(); seen = state(), {sharding}", "--spmd --out seen")
    [(trained, spec)] = nb.value("seen")
    assert nb.value("state()") == trained and "devices=[2,1]" in spec
    nb.failing_step("os.kill(os.getpid(), 9)", "--spmd")
    assert nb.on_cores(f"state(), {sharding}", "--spmd") == [(trained, spec)]
    nb.run("nn.init.ones_(model[0].weight)")
    assert nb.on_cores(f"model[0].weight.sum().item(), {sharding}", "--spmd") == [(16, spec)]


def test_an_assignment_counts_wherever_it_is_made(nb):
    nb.run(
        "def add(): get_ipython().run_cell_magic('tpu_step', '--cores 2', 'best += 1')\nbest = 0"
    )
    nb.run("add()")
    nb.run("%%time\nbest = 0")
    nb.run("add()")
    assert nb.on_cores("best") == [1, 1]
    nb.run("for fold in range(2):\n  best = 0\n  for epoch in range(2): add()")
    assert nb.on_cores("best") == [2, 2]
    nb.run("""
        CELL = "total += rate; seen.append(total)"
        def objective(rate):
            total, seen = 0, []
            for _ in range(2):
                get_ipython().run_cell_magic("tpu_step", "--cores 2", CELL)
            return seen
    """)
    nb.run("results = [objective(n) for n in (1, 1, 5)]")
    assert nb.value("results") == [[1, 2], [1, 2], [5, 10]]
    nb.run("CELL = 'seen.append(rank)'")
    assert "`seen` differs from core to core" in nb.fail("objective(1)").error


def test_a_module_s_own_objects_follow_the_notebook(nb):
    source = "class Config: pass\ncfg = Config()\ndef rate(given=cfg): return given.rate"
    (nb.folder / "config_2.py").write_text(source)
    nb.run(
        "import importlib; importlib.invalidate_caches(); import config_2; config_2.cfg.rate = 1"
    )
    nb.run("from config_2 import rate")
    assert nb.on_cores("rate()") == [1, 1]
    nb.run("config_2.cfg.rate = 2")
    assert nb.on_cores("rate()") == [2, 2]
    nb.run("config_2.cfg.rate = 3")
    nb.step("import config_2 as again; seen = again.rate()", "--fresh --out seen")
    assert nb.value("seen") == [3, 3]


def test_the_code_of_the_user_s_own_module_can_be_replaced_and_put_back(nb):
    source = "def base(): return 1\nclass Layer:\n  def size(self): return base()"
    (nb.folder / "layers_1.py").write_text(source + "\n  def __len__(self): return 1")
    nb.run("import importlib; importlib.invalidate_caches(); import layers_1 as L")
    nb.run("olds = L.base, L.Layer.size, L.Layer.__len__")
    nb.run("L.base, L.Layer.size = lambda: 5, lambda self: olds[1](self) + 1")
    nb.run("L.Layer.__len__ = lambda self: 3")
    assert nb.step("seen = L.Layer().size(), len(L.Layer())", "--out seen").stderr == ""
    nb.run("L.base, L.Layer.size, L.Layer.__len__ = olds")
    assert [*nb.value("seen"), *nb.on_cores("L.Layer().size(), len(L.Layer())")] == [
        *[(6, 3)] * 2,
        *[(1, 1)] * 2,
    ]


def test_a_weight_s_hooks_last_through_the_move(nb):
    nb.run(SETUP + "model[0].weight.register_hook(torch.zeros_like)")
    nb.step("""
        seen = []
        model[2].bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.is_xla))
        train()
    """)
    assert nb.value("model[0].weight.tolist() == start")
    assert nb.on_cores("seen") == [[True, True]] * 2


def test_a_cache_that_the_notebook_clears_is_cleared_on_the_cores(nb):
    nb.run("import functools\nRATE = 1\n@functools.cache\ndef rate(): return RATE")
    assert nb.on_cores("rate()") == [1, 1]
    nb.run("RATE = 2")
    assert nb.on_cores("rate()") == [1, 1]
    nb.run("rate.cache_clear()")
    assert nb.on_cores("rate()") == [2, 2]


def test_a_whole_model_of_the_notebook_s_class_is_saved_on_a_core(nb):
    nb.run("class Mine(nn.Linear): pass\nmodel = Mine(1, 1)")
    nb.step("model.bias.data.fill_(3)\nif rank == 0: torch.save(model, 'whole.pt')")
    assert nb.value("torch.load('whole.pt', weights_only=False).bias.item()") == 3


def test_a_loader_whose_workers_run_in_the_notebook_gets_its_own_on_the_cores(nb):
    nb.run("loader = DataLoader(range(3), num_workers=1, persistent_workers=True); list(loader)")
    assert nb.on_cores("[x.item() for x in loader]") == [[0, 1, 2]] * 2
    assert nb.run("assert len(list(loader)) == 3; loader._iterator = None").stderr == ""


def test_both_sides_write_to_a_log_that_the_notebook_began_afresh(nb):
    nb.run("import logging; log = logging.getLogger('fold'); file = logging.FileHandler('f', 'w')")
    nb.run("log.addHandler(file); log.error('a')")
    nb.step("log.error('b')")
    nb.run("log.error('c'); log.removeHandler(file)")
    assert nb.value("open('f').read().split()") == ["a", "b", "b", "c"]


def test_a_class_that_differs_by_rank_can_be_pulled(nb):
    nb.run("class CFG:\n    rate = 1")
    nb.step("CFG.rank, CFG.device = rank, device")
    nb.run("%tpu_pull CFG --rank 1")
    assert nb.value("CFG.rank") == 1


@pytest.mark.skipif(not TWIN.exists(), reason="the twin notebooks are not part of the project")
def test_the_twin_notebooks_agree(nb, new_kernel):
    twin = SimpleNamespace(**runpy.run_path(TWIN / "twin.py"))
    for case in re.split(r"(?m)^#### ", (TWIN / "cases.txt").read_text())[1:]:
        cells = [cell.strip() for cell in re.split(r"(?m)^--$", case.partition("\n")[2])]
        nb.clear()
        plain = ["%reset -f", twin.PLAIN + twin.START, *map(twin.as_plain, cells)]
        shown = twin.play(nb.client, [twin.OURS + twin.START, *map(twin.as_ours, cells)])
        assert shown == twin.play(new_kernel.client, plain) != [], case
