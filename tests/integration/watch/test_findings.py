"""Each finding is provoked on torch_xla and silenced by its fix; healthy loops get none."""

import collections

import pytest

from xla_magics.watch.findings import bucket_lengths

SETUP = """
torch.manual_seed(0)
DATA = TensorDataset(torch.randn(200, 8), torch.randn(200, 1))
class Slow(Dataset):
    def __len__(self):
        return 200
    def __getitem__(self, index):
        time.sleep(0.04)
        return DATA[index]
def shard(data=DATA, batch=4, **options):
    sampler = DistributedSampler(data, world_size, rank)
    return DataLoader(data, batch, sampler=sampler, **options)
with open("helper.py", "w") as file:
    file.write("def check(loss): assert loss < 1e9")
def on_device(loader):
    return pl.MpDeviceLoader(loader, device)
"""
LOOP = """
model = nn.Linear(8, 1).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
kept = []; {before}
for step, (x, y) in enumerate({batches}):
    optimizer.zero_grad()
    loss = F.mse_loss(model({x}).mean(), y.to(device).mean())
    loss.backward()
    {update}
    {after}
"""
PARTS = {
    "before": "",
    "batches": "on_device(shard())",
    "x": "x",
    "update": "xm.optimizer_step(optimizer)",
    "after": "",
}
PLATEAU = "scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)"
CLOSURE = "xm.add_step_closure(lambda loss: kept.append(loss.item()), args=(loss,))"
UNMARKED = {"batches": "shard()", "x": "x.to(device)"}

# The kind, the faulty parts of the loop, the fixed ones, and what the finding says.
CASES = {
    "lengths": (
        "recompiling",
        {"x": "torch.ones(4, 3 + step, 8).to(device)"},
        {"x": "torch.ones(4, (3 + step + 7) // 8 * 8, 8).to(device)"},
        ["dimension 1 up to the next of [8, 16, 24, 32]", "cell line 7"],
    ),
    "slow data": (
        "input_bound",
        {"batches": "on_device(shard(Slow()))"},
        {"batches": "on_device(shard(TensorDataset(*DATA[:])))"},
        ["num_workers=0", "Host CPU", "cell line 5"],
    ),
    "slow data in short epochs": (
        "input_bound",
        {"batches": "(b for _ in range(3) for b in on_device(shard(Slow(), 20)))"},
        {"batches": "(b for _ in range(3) for b in on_device(shard(DATA, 20)))"},
        ["num_workers=0"],
    ),
    "no boundary": ("growing_graph", UNMARKED, UNMARKED | {"after": "torch_xla.sync()"}, ["25 it"]),
    "kept tensors": (
        "leak",
        {"after": "kept.append(x.sum() + torch.ones(2**18, device=device))"},
        {"after": CLOSURE},
        ["`kept`", "MiB a step (rehearsal)"],
    ),
    "kept arrays": ("leak", {"after": "kept.append(np.ones(2**20))"}, {}, ["Host", "`kept`"]),
    "item": ("host_sync", {"after": "loss.item()"}, {"after": CLOSURE}, ["cell line 10"]),
    "a library reads": (
        "host_sync",
        {"before": "from helper import check", "after": "check(loss)"},
        {},
        ["`helper.check` read a value", "cell line 10"],
    ),
    "fallback": (
        "host_sync",
        {"x": "x * x.median()"},
        {"x": "x * x.mean()"},
        ["aten::median", "cell line 7"],
    ),
    "plain step": ("cores_diverged", {"update": "optimizer.step()"}, {}, ["xm.optimizer_step"]),
    "own metric": (
        "cores_diverged",
        {"before": PLATEAU, "after": "if step < 3: scheduler.step(step * (2 * rank - 1))"},
        {
            "before": PLATEAU,
            "after": "if step < 3: scheduler.step(xm.mesh_reduce('m', step * rank, np.mean))",
        },
        ["learning rates", "xm.mesh_reduce"],
    ),
    "no sampler": (
        "same_data",
        {"batches": "on_device(DataLoader(DATA, 8, shuffle=True))"},
        {},
        ["DistributedSampler"],
    ),
}


def run(nb, parts, flags=""):
    output = nb.step(LOOP.format(**PARTS | parts), flags)
    return output, nb.value("[finding.kind for finding in xla_magics.last_run().findings]")


@pytest.mark.parametrize("name", CASES)
def test_a_finding_and_its_fix(nb, name):
    kind, faulty, fixed, phrases = CASES[name]
    nb.run(SETUP)
    output, kinds = run(nb, faulty)
    assert kinds == [kind], output.text
    assert [phrase for phrase in phrases if phrase not in output.text] == [], output.text
    assert run(nb, fixed)[1] == []


def test_a_finding_can_be_switched_off(nb):
    nb.run(SETUP)
    assert run(nb, {"after": "loss.item()"}, "--ignore host_sync")[1] == []
    nb.run("%config StepMagics.ignore = ['host_sync']")
    kinds = run(nb, {"after": "loss.item()"})[1]
    nb.run("%config StepMagics.ignore = []")
    assert kinds == []


def test_evaluation_accumulation_a_scheduler_and_short_batches_are_healthy(nb):
    nb.run(SETUP)
    output = nb.step("""
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)).to(device)
        optimizer = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=100)
        for epoch in range(3):
            model.train()
            for step, (x, y) in enumerate(on_device(shard(batch=6))):
                loss = F.mse_loss(model(x), y)
                loss.backward()
                if step % 4 == 3:
                    xm.reduce_gradients(optimizer)
                    nn.utils.clip_grad_norm_(model.parameters(), 1)
                    optimizer.step()
                    optimizer.zero_grad()
                    scheduler.step()
                if step % 10 == 0:
                    loss.item()
            model.eval()
            with torch.no_grad():
                scores = [model(x).cpu() for x, _ in on_device(DataLoader(DATA, 7))]
    """)
    assert nb.value("xla_magics.last_run().findings") == (), output.text


def test_buckets_cover_every_length_with_little_padding():
    lengths = collections.Counter({20: 50, 30: 50, 60: 20, 100: 5, 505: 1})
    assert bucket_lengths(lengths) == [32, 64, 128, 512]
