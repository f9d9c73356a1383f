"""Eight cores train as one process would, and their collectives give a TPU's results."""

import pytest

DATA = """
torch.manual_seed(0)
X, Y = torch.randn(256, 6), torch.randn(256, 1)
def build():
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 1))
"""


def test_eight_cores_give_the_weights_of_one_process_with_eight_times_the_batch(nb):
    nb.run(DATA + "import copy\nmodel = build()\nalone = copy.deepcopy(model)")
    output = nb.run("""
        %%tpu_step --out model
        model.to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        data = TensorDataset(X, Y)
        sampler = DistributedSampler(data, world_size, rank, shuffle=False)
        for x, y in pl.MpDeviceLoader(DataLoader(data, 4, sampler=sampler), device):
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            xm.optimizer_step(optimizer)
    """)
    nb.run("""
        optimizer = torch.optim.SGD(alone.parameters(), lr=0.1, momentum=0.9)
        for x, y in DataLoader(TensorDataset(X, Y), 32):
            optimizer.zero_grad()
            F.mse_loss(alone(x), y).backward()
            optimizer.step()
        for replica in model:
            torch.testing.assert_close(replica.state_dict(), alone.state_dict(), atol=1e-6, rtol=0)
    """)
    assert nb.value("len(model)") == 8
    assert output.stderr == ""
    first, last = output.stdout.rstrip().split("\n", 1)
    assert first == "No TPU here: this is a rehearsal on 8 CPU processes."
    assert last.replace("\n", " · ") == nb.value("str(xla_magics.last_run())")
    assert "8 cores (CPU rehearsal)" in last and "8 steps" in last and "(rehearsal)" in last
    assert nb.value("(run := xla_magics.last_run()).status, run.findings") == ("ok", ())
    assert 1 <= nb.value("run.compilations") <= 3


def test_broadcast_master_param_master_print_and_save(nb):
    output = nb.step(
        """
        layer = nn.Linear(1, 1).to(device)
        nn.init.constant_(layer.weight, rank + 5)
        xm.broadcast_master_param(layer)
        weight = layer.weight.item()
        xm.master_print("only once")
        xm.save({"rank": torch.tensor(rank, device=device)}, "saved.pt")
        """,
        "--out weight --show all",
    )
    assert nb.value("weight") == [5, 5]
    assert output.stdout.count("only once") == 1
    assert nb.value("torch.load('saved.pt')['rank'].item()") == 0


def test_torch_distributed_works_and_can_be_run_again(nb):
    for _ in range(2):
        nb.step(
            """
            import torch.distributed as dist
            import torch_xla.distributed.xla_backend
            dist.init_process_group("xla", init_method="xla://")
            total = torch.tensor([rank + 1.0], device=device)
            dist.all_reduce(total)
            parts = [torch.zeros(1, device=device) for _ in range(world_size)]
            dist.all_gather(parts, torch.tensor([rank + 0.0], device=device))
            dist.barrier()
            seen = dist.get_rank(), dist.get_world_size(), total.item(), torch.cat(parts).tolist()
            """,
            "--out seen",
        )
        assert nb.value("seen") == [(0, 2, 3, [0, 1]), (1, 2, 3, [0, 1])]


def test_distributed_data_parallel_keeps_replicas_equal(nb):
    nb.run(DATA)
    nb.step(
        """
        import torch.distributed as dist
        import torch_xla.distributed.xla_backend
        dist.init_process_group("xla", init_method="xla://")
        model = nn.parallel.DistributedDataParallel(build().to(device))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            optimizer.zero_grad()
            F.mse_loss(model(X[rank::2].to(device)), Y[rank::2].to(device)).backward()
            optimizer.step()
            torch_xla.sync()
        weights = model.module[0].weight.tolist()
        """,
        "--out weights",
    )
    assert nb.value("weights[0] == weights[1]")


def test_work_on_the_cpu_in_an_earlier_cell_changes_nothing(nb):
    nb.run("""
        (torch.randn(2000, 2000, requires_grad=True) @ torch.randn(2000, 2000)).sum().backward()
    """)
    nb.step(
        """
        product = (torch.ones(1500, 1500) @ torch.ones(1500, 1500))[0, 0].item()
        weight = torch.ones(2, device=device, requires_grad=True)
        (weight * product).sum().backward()
        gradient = weight.grad.tolist()
        """,
        "--fresh --out gradient",
    )
    assert nb.value("gradient") == [[1500, 1500]] * 2


def test_one_core_is_a_world_of_one(nb):
    assert nb.on_cores("rank, world_size, xm.mesh_reduce('a', 3, sum)", cores=1) == [(0, 1, 3)]


def test_the_dict_that_locals_gave_is_left_as_it_was(nb):
    nb.run("""
        def train(lr):
            settings = locals()
            model = nn.Linear(2, 2).to(device)
            optimizer = torch.optim.SGD(model.parameters(), lr)
            for _ in range(5):
                model(torch.ones(1, 2, device=device)).sum().backward()
                xm.optimizer_step(optimizer, barrier=True)
            return settings
    """)
    assert nb.on_cores("train(0.1)") == [{"lr": 0.1}] * 2


@pytest.mark.parametrize(
    ("cell", "flags"), [("lock", ""), ("if", ""), ("pass", "--mistyped"), ("pass", "--out none")]
)
@pytest.mark.parametrize("cores", [0, 2])
def test_the_last_run_has_failed_after_a_cell_that_is_refused(nb, cell, flags, cores):
    nb.step("pass", cores=cores)
    nb.run("import threading; lock = threading.Lock()" if cores else "pass")
    nb.failing_step(cell, flags, cores)
    assert nb.value("xla_magics.last_run().status") == "failed"
