"""Gathering predictions, a fold on each core, and one model over all cores."""

import pytest

PREDICT = """
sampler = DistributedSampler(X, world_size, rank, shuffle={})
loader = pl.MpDeviceLoader(DataLoader(X, 4, sampler=sampler), device)
with torch.no_grad():
    own = [model.to(device)(x) for x in loader]
everything = xla_magics.gather(own, loader)
"""


@pytest.mark.parametrize("shuffle", [False, True])
def test_gather_on_eight_cores_equals_one_core(nb, shuffle):
    nb.run("X, model = torch.randn(45, 3), nn.Linear(3, 2)\nexpected = model(X).detach()")
    nb.step(PREDICT.format(shuffle), "--out everything,own", cores=8)
    nb.run("for each in everything:\n    torch.testing.assert_close(each, expected)")
    if not shuffle:
        nb.run("torch.testing.assert_close(xla_magics.gather(own, len(X)), expected)")


FOLD = """
if rank < 3:
    model = nn.Linear(1, 1).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
    for x in pl.MpDeviceLoader(DataLoader(torch.arange(20.0 + rank)[:, None] * 0), device):
        optimizer.zero_grad()
        (model(x) - rank).square().sum().backward()
        xm.optimizer_step(optimizer)
    {}
    score = round(model.bias.item(), 3) + 0
    xm.master_print("score", score)
    xm.save(model.state_dict(), f"fold{{rank}}.pt")
"""


def test_each_core_trains_shows_and_saves_its_own_fold(nb):
    output = nb.step(FOLD.format(""), "--independent --out score", cores=4)
    assert nb.value("score") == [0, 1, 2, None]
    assert "[rank 2] score 2.0" in output.stdout and output.stderr == ""
    assert nb.value(
        "round(torch.load('fold2.pt')['bias'].item()), xla_magics.last_run().findings"
    ) == (2, ())


@pytest.mark.parametrize("fault", ["1 / 0", "os.kill(os.getpid(), 9)"])
def test_one_fold_s_failure_spares_the_others(nb, fault):
    output = nb.failing_step(FOLD.format(f"if rank == 1: {fault}"), "--independent --out score", 4)
    assert "ank 1" in output.error and "Ranks 0, 2 and 3 finished" in output.error
    assert ("takes the others with it" in output.error) == ("kill" in fault)
    assert nb.value("score") == [0, None, 2, None]
    nb.run("%tpu_pull model --rank 2")
    assert nb.value("round(model.bias.item())") == 2


def test_a_collective_is_refused_when_each_core_works_alone(nb):
    assert "--independent" in nb.failing_step("xm.rendezvous('a')", "--independent").error


SHARDED = """
import torch_xla.distributed.spmd as xs
model.to(device)
xs.mark_sharding(model.weight, mesh, ("data", None))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
sharding = xs.ShardingSpec(mesh, ("data", None))
for x in pl.MpDeviceLoader(DataLoader(X, 16), device, input_sharding=sharding):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
"""


def test_spmd_runs_once_over_all_cores_and_matches_plain_torch(nb):
    nb.run("""
        import copy
        X, model = torch.randn(96, 512), nn.Linear(512, 2048)
        alone = copy.deepcopy(model)
        %hbm_watch
    """)
    output = nb.step(SHARDED, "--spmd", cores=8)
    used = nb.value("[memory.used for memory in xla_magics.timeline()[-1].cores.values()]")
    nb.run("""
        %hbm_watch stop
        %tpu_pull model
        optimizer = torch.optim.SGD(alone.parameters(), lr=0.1)
        for x in DataLoader(X, 16):
            optimizer.zero_grad()
            alone(x).square().mean().backward()
            optimizer.step()
        torch.testing.assert_close(model.weight, alone.weight)
    """)
    assert "8 CPU devices" in output.stdout
    # torch_xla 2.9 announces the end of its partitioner, and other tests may fill the host's RAM.
    lines = output.stderr.splitlines()
    assert [line for line in lines if "GSPMD" not in line and "Host RAM" not in line] == []
    assert len(used) == 8 and 2**19 <= used[0] < 2**22
    nb.run("%tpu_fit --out fit")
    assert nb.value("fit.spmd, fit.fits, fit.split.weights") == (True, True, 2**19 + 2048 * 4)
