"""A rehearsal's collectives are nodes of the graph, and give a TPU's results."""

import pytest

MINE = "torch.tensor([rank + 1.0, 10.0 * rank], device=device)"
COLLECTIVES = {
    "ordinal": ("xr.global_ordinal(), xr.world_size(), world_size", [(r, 4, 4) for r in range(4)]),
    "master": ("xm.is_master_ordinal()", [True, False, False, False]),
    "sum": (f"xm.all_reduce('sum', {MINE}, scale=0.5).tolist()", [[5, 30]] * 4),
    "max": (f"xm.all_reduce('max', {MINE}).tolist()", [[4, 30]] * 4),
    **{
        f"{kind} keeps rank {owner}'s NaN": (
            f"str(xm.all_reduce({kind!r}, {MINE}[0] * 0 / (rank - {owner})).item())",
            ["nan"] * 4,
        )
        for kind in ("min", "max")
        for owner in (0, 1, 3)
    },
    "the scale is rounded to the tensor's type": (
        "xm.all_reduce('sum', torch.tensor(1.25).bfloat16().to(device), scale=1 / 3).item()",
        [1.671875] * 4,
    ),
    "no LOCAL_RANK, as on a TPU": ("os.environ.get('LOCAL_RANK')", [None] * 4),
    "bfloat16": (f"xm.all_reduce('sum', {MINE}.bfloat16()).tolist()", [[10, 60]] * 4),
    "in place": (f"(xm.all_reduce('sum', [t := {MINE}]), t.tolist())[1]", [[10, 60]] * 4),
    "groups": (
        f"xm.all_reduce('sum', {MINE}, groups=[[0, 1], [2, 3]]).tolist()",
        [[3, 10], [3, 10], [7, 50], [7, 50]],
    ),
    "all_gather": (f"xm.all_gather({MINE}[:1]).tolist()", [[1, 2, 3, 4]] * 4),
    "reduce_scatter": (
        "xm.reduce_scatter('sum', torch.arange(4.0, device=device) + rank, 1.0, 0, 4).tolist()",
        [[6], [10], [14], [18]],
    ),
    "broadcast": (f"(xm.collective_broadcast([t := {MINE}], 2), t.tolist())[1]", [[3, 20]] * 4),
    "rendezvous": ("xm.rendezvous('tag', b'x' * rank)", [[b"", b"x", b"xx", b"xxx"]] * 4),
    "all_gather of a list": (
        f"[t.tolist() for t in xm.all_gather([{MINE}[:1], {MINE}[1:]], pin_layout=False)]",
        [[[1, 2, 3, 4], [0, 10, 20, 30]]] * 4,
    ),
    "all_gather along another dimension": (
        f"xm.all_gather({MINE}[:, None], 1).tolist()",
        [[[1, 2, 3, 4], [0, 10, 20, 30]]] * 4,
    ),
    "all_gather in groups": (
        f"xm.all_gather({MINE}[:1], groups=[[1, 0], [2, 3]]).tolist()",
        [[2, 1], [2, 1], [3, 4], [3, 4]],
    ),
    "all_to_all": (
        "xm.all_to_all(torch.arange(4, device=device) + 10 * rank, 0, 0, 4).tolist()",
        [[rank + 10 * source for source in range(4)] for rank in range(4)],
    ),
    "permute": (
        f"xm.collective_permute({MINE}, [[0, 1], [1, 2], [3, 0]]).tolist()",
        [[4, 30], [1, 0], [2, 10], [0, 0]],
    ),
    "a transposed input": (
        "xm.all_reduce('sum', torch.arange(4.0, device=device).view(2, 2).T).tolist()",
        [[[0, 8], [4, 12]]] * 4,
    ),
    "nothing": ("xm.all_reduce('sum', torch.ones(0, device=device)).tolist()", [[]] * 4),
    "a size that torch reads with the GIL held": (
        "len(torch.zeros(xm.all_reduce('sum', torch.tensor(rank).to(device))))",
        [6] * 4,
    ),
    "mesh_reduce": ("xm.mesh_reduce('tag', rank, sum)", [6] * 4),
}


@pytest.fixture(scope="module")
def four_cores(module_kernel):
    module_kernel.clear()
    return module_kernel


@pytest.mark.parametrize("name", COLLECTIVES)
def test_collective(four_cores, name):
    expression, expected = COLLECTIVES[name]
    assert four_cores.on_cores(expression, cores=4) == expected


DTYPES = "float32 float64 float16 bfloat16 int8 int16 int32 int64 uint8 bool complex64"


def test_every_dtype_is_reduced_and_gathered(four_cores):
    four_cores.step(
        f"""
        wanted = [torch.tensor([[1, r == 2] for r in range(4)]) for _ in {DTYPES!r}.split()]
        wanted = [t.to(getattr(torch, name)) for t, name in zip(wanted, {DTYPES!r}.split())]
        sums = xm.all_reduce("sum", [t[rank].to(device) for t in wanted])
        rows = [xm.all_gather(t[rank][None].to(device)) for t in wanted]
        torch_xla.sync()
        for whole, total, gathered in zip(wanted, sums, rows):
            torch.testing.assert_close(total.cpu(), whole.sum(0).to(whole.dtype))
            torch.testing.assert_close(gathered.cpu(), whole)
        """,
        cores=4,
    )


def test_ranks_do_not_follow_the_processes_and_rank_0_is_the_master(four_cores):
    facts = four_cores.on_cores("os.getpid(), xr.local_ordinal(), xm.is_master_ordinal()", cores=4)
    pids, ordinals, masters = zip(*facts, strict=True)
    assert pids[0] != min(pids) and list(pids) == four_cores.core_pids()
    assert (ordinals, masters) == ((0, 1, 2, 3), (True, False, False, False))


def test_a_process_group_of_some_ranks_is_refused_as_by_xla(four_cores):
    code = """
        import torch.distributed as dist
        dist.init_process_group("xla", init_method="xla://")
        odd = dist.new_group([1, 3])
        if rank % 2:
            dist.all_reduce(torch.ones(1, device=device), group=odd)
    """
    assert "XLA does not compile [[1, 3]]" in four_cores.failing_step(code, cores=4).error


def test_functional_collectives(four_cores):
    four_cores.step(
        """
        import torch.distributed as dist, torch.distributed._functional_collectives as functional
        dist.init_process_group("xla", init_method="xla://")
        mine, everyone = torch.arange(8, device=device) + 10 * rank, dist.group.WORLD
        results = [
            functional.all_reduce(mine[:2], "max", everyone),
            functional.all_gather_tensor(mine[1:3], 0, everyone),
            functional.reduce_scatter_tensor(mine, "sum", 0, everyone),
            functional.all_to_all_single(mine, None, None, everyone),
        ]
        """,
        cores=4,
    )
    assert four_cores.on_cores("[result.tolist() for result in results]", cores=4) == [
        [
            [30, 31],
            [1, 2, 11, 12, 21, 22, 31, 32],
            [60 + 8 * r, 64 + 8 * r],
            [10 * source + 2 * r + place for source in range(4) for place in range(2)],
        ]
        for r in range(4)
    ]


@pytest.mark.parametrize("compiled", ["model", "step"])
def test_torch_compile_trains_as_lazy_tracing_does(nb, compiled):
    cell = """
        torch.manual_seed(0)
        model = nn.Linear(2, 2).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        def step(x):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            xm.optimizer_step(optimizer)
        {}
        for number in range(6):
            step(torch.full((1, 2), (rank + number) / 10).to(device))
            torch_xla.sync()
        weights = model.weight.flatten().tolist()
    """
    nb.step(cell.format(""))
    expected = nb.on_cores("weights")[0]
    compiling = f"{compiled} = torch.compile({compiled}, backend='openxla')"
    assert "global hooks" not in nb.step(cell.format(compiling), "--timeout 60").stderr
    assert nb.on_cores("weights") == [pytest.approx(expected)] * 2


STEP = """
import torch_xla.debug.metrics as metrics
model = nn.Linear(4, 4).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def step(x):
    optimizer.zero_grad()
    with torch_xla.amp.autocast(device):
        output = model(x)
    loss = output.float().square().mean()
    loss.backward()
    xm.optimizer_step(optimizer)
    # These depend on nothing but the order in which they were traced.
    return output.dtype, xm.all_reduce("max", x.max()), xm.all_gather(x[0]), xm.all_reduce("sum", x)
step = torch_xla.compile(step, full_graph=True)
for number in range(23):
    if number == 3:
        xm.wait_device_ops()
        metrics.clear_all()
    results = step(torch.full((2, 4), (number + rank) / 32).to(device))
xm.wait_device_ops()
counts = metrics.counter_value("UncachedCompile"), metrics.metric_data("ExecuteTime")[0]
"""


def test_a_step_with_several_collectives_is_one_graph_that_compiles_once(nb):
    assert nb.step(STEP, "--out counts").stderr == ""
    assert nb.value("counts, xla_magics.last_run().compilations <= 2") == ([(None, 20)] * 2, True)
    first, second = nb.on_cores("str(results[0]), results[1].item(), model.weight.tolist()")
    assert first == second and first[:2] == ("torch.bfloat16", 23 / 32)


def test_graphs_that_share_no_tensor_keep_their_order(nb):
    nb.step("""
        large, totals = torch.ones(900, 900).to(device), []
        for _ in range(10):
            slow = (large @ large if rank else large)[0, 0]
            totals.append(xm.all_reduce("sum", slow))
            torch_xla.sync()
            totals.append(xm.all_reduce("sum", torch.ones(2).to(device))[0])
            torch_xla.sync()
    """)
    assert nb.on_cores("[total.item() for total in totals]") == [[901, 2] * 10] * 2


def test_gather_leaves_the_device_alone(nb):
    nb.step("""
        import torch_xla.debug.metrics as metrics
        rows = xla_magics.gather(torch.arange(rank, 2**21, 2), 2**21)
        seen = torch.equal(rows, torch.arange(2**21)), metrics.counter_value("UncachedCompile")
        folder = xla_magics.cluster.worker.current.current_core().folder
    """)
    letters = "[name for name in os.listdir(folder) if 'statistics' not in name]"
    assert nb.on_cores(f"seen, {letters}") == [((True, None), ["store"])] * 2
