"""What torch_xla's collectives get wrong is caught alike in a rehearsal and before its own."""

import pytest
from kernel import Kernel, fit_cell

SETUP = """
import torch.distributed as dist, torch_xla.core.functions as functions
dist.init_process_group("xla", init_method="xla://")
torch.manual_seed(0)
model = nn.Linear(2, 2).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x = torch.tensor([[1.0, 2.0], [3.0, 4.0]]).to(device)
"""


@pytest.fixture(scope="module", params=[2, 1], ids=["rehearsed", "torch_xla's own"])
def cores(request):
    return request.param


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("safeguards"), XLA_ALWAYS_ALLREDUCE="1") as kernel:
        yield kernel


@pytest.fixture
def on(kernel, cores):
    """torch_xla skips `optimizer_step`'s all-reduce on one core, so there we call Accelerate's."""

    class On:
        def step(self, code):
            return kernel.step(self._adapt(code), cores=cores)

        def error(self, code):
            pids, error = kernel.core_pids(), kernel.failing_step(self._adapt(code), cores=cores)
            assert kernel.core_pids() == pids
            return error.error

        def value(self, expression):
            return kernel.on_cores(expression, cores=cores)[0]

        def _adapt(self, code):
            if cores > 1:
                return code
            reduction = "xm.all_reduce('sum', xm._fetch_gradients(optimizer))"
            return code.replace("xm.optimizer_step(optimizer)", reduction)

    kernel.clear()
    kernel.step(SETUP, cores=cores)
    return On()


@pytest.mark.parametrize(
    ("view", "factors"),
    [("x[0]", [1, 1, 0, 0]), ("x.data[:, 1]", [0, 1, 0, 1]), ("x.view(-1)", [1, 1, 1, 1])],
)
def test_a_reduction_in_place_of_a_view_reaches_its_base(on, cores, view, factors):
    output = on.step(f"before = x[1]\nxm.all_reduce('sum', [{view}], scale=3.0)")
    expected = [n * (3 * cores if factor else 1) for n, factor in enumerate(factors, 1)]
    assert on.value("x.flatten().tolist(), before.tolist()") == (expected, expected[2:])
    if 0 in factors:
        assert "`all_reduce` at cell line 3 writes to a view" in output.stderr
        assert ".clone()" in output.stderr
    else:
        assert output.stderr == ""


def test_a_reduction_in_place_reaches_earlier_views(on, cores):
    on.step("row = x[1]\nxm.all_reduce('sum', [x], scale=3.0)")
    assert on.value("row.tolist()") == [9 * cores, 12 * cores]


def test_a_view_is_reduced_as_its_base_now_stands(on, cores):
    on.step("""
        first, second = x
        x.mul_(10)
        xm.all_reduce("sum", [first], scale=3.0)
        gathered = xm.all_gather(second, pin_layout=False)
    """)
    expected = [[30 * cores, 60 * cores], [30, 40]], [30, 40] * cores
    assert on.value("x.tolist(), gathered.tolist()") == expected


def test_two_views_of_one_base_in_one_call(on, cores):
    on.step("xm.all_reduce('sum', [x[0], x[1, :1]], scale=3.0)")
    assert on.value("x.flatten().tolist()") == [3 * cores, 6 * cores, 9 * cores, 4]


def test_gradients_that_autograd_cut_from_one_tensor_get_no_note(on):
    output = on.step("""
        (torch.cat([model.bias, model.weight.flatten()]) * 2).sum().backward()
        xm.optimizer_step(optimizer)
    """)
    assert output.stderr == "" and on.value("model.bias.grad.tolist()") == [2, 2]


def test_an_output_that_is_a_view_reaches_its_base(on, cores):
    on.step("""
        rows = torch.zeros(2, 2 * world_size).to(device)
        xm.all_gather(x[0], output=rows[1], pin_layout=False)
    """)
    assert on.value("rows.tolist()") == [[0, 0] * cores, [1, 2] * cores]


def test_gradients_in_one_flat_buffer_are_reduced_there(on, cores):
    on.step("""
        flat = torch.ones(8).to(device)
        model.weight.grad, model.bias.grad = flat[:4].view(2, 2), flat[4:6]
        xm.all_reduce("sum", xm._fetch_gradients(optimizer), scale=3.0)
    """)
    assert on.value("flat.tolist()") == [3 * cores] * 6 + [1, 1]


TRAIN = "loss = model(x).sum()\nloss.backward()\n"


@pytest.mark.parametrize(
    "pinned", ["xm.optimizer_step(optimizer)", "xm.all_gather(x)", "xm.collective_broadcast([x])"]
)
def test_a_step_may_not_mix_pinned_and_free_layouts(on, pinned):
    for first, second, line in [
        (pinned, "dist.all_reduce(x)", 4),
        ("dist.all_reduce(x)", pinned, 5),
    ]:
        error = on.error(f"{TRAIN}{first}\n{second}")
        assert "at cell line 5 shares a step with" in error
        assert "at cell line 4, and only one of them pins its layout" in error
        assert f"` at cell line {line}, or call `torch_xla.sync()`" in error


def test_the_fixes_for_mixed_layouts_work(on):
    on.step(f"{TRAIN}xm.optimizer_step(optimizer)\ntorch_xla.sync()\ndist.all_reduce(x)")
    on.step(f"{TRAIN}xm.optimizer_step(optimizer, pin_layout=False)\ndist.all_reduce(x)")
    assert on.value("x.isfinite().all().item()")


def test_a_refused_broadcast_leaves_its_tensors_as_they_were(on, kernel, cores):
    on.error("dist.all_reduce(x * 2)\nxm.collective_broadcast([x])")
    assert kernel.on_cores("x.tolist()", cores=cores) == [[[1, 2], [3, 4]]] * cores


@pytest.mark.parametrize(
    ("call", "said"),
    [
        ("xm.optimizer_step(optimizer)", "has no gradient to average, which crashes torch_xla"),
        ("xm.collective_broadcast([*model.buffers()])", "got an empty list"),
        ("xm.all_reduce('sum', x.long(), scale=0.5)", "cut `scale=0.5` to 0 for torch.int64"),
        ("xm.all_reduce('sum', x, groups=(tuple(range(world_size)),))", "as a list of lists"),
        ("xm.all_reduce('sum', x, groups=[[0, 2]])", "ranks in exactly one of its groups"),
        ("xm.all_gather(x, groups=[])", "leave `groups` out"),
        ("xm.all_gather(x.sum())", "`value.reshape(1)`"),
        ("xm.all_gather(x.sum(), pin_layout=False)", "`value.reshape(1)`"),
        ("xm.all_gather([x])", "needs `pin_layout=False`"),
        ("xm.all_gather([x, x.long()], pin_layout=False)", "make one call for each"),
        ("xm.all_gather(x, output=x[0])", "needs an `output` of torch.float32["),
        ("xm.reduce_scatter('sum', x, 1.0, -1, world_size)", "write 1 for -1"),
        ("xm.all_to_all(x, 0, 0, 4)", "one part for each core, not 4"),
    ],
)
def test_a_call_that_torch_xla_would_not_survive_is_refused(on, call, said):
    error = on.error(f"pass\n{call}")
    assert "` at cell line 3 " in error and said in error


@pytest.mark.parametrize("call", ["xm.all_reduce('sum', y, 2.0)", "xm.all_gather(y)"])
def test_a_backward_pass_does_not_silently_end_at_a_collective(on, call):
    code = f"y = model(x)\nz = {call}\nz /= 2\n(z.sum() + y.sum()).backward()"
    error = on.error(code)
    assert "The backward pass has reached `all_" in error and "at cell line 3" in error
    assert "torch_xla.core.functions" in error and ".detach()" in error
    gradients = []
    for fixed in (
        call.replace("(y", "(y.detach()").replace(" y,", " y.detach(),"),
        call.replace("xm.", "functions."),
    ):
        on.step(
            "optimizer.zero_grad()\n" + code.replace(call, fixed).replace("z /= 2", "z = z / 2")
        )
        gradients.append(on.value("model.bias.grad.tolist()"))
    assert gradients == [[2, 2], [4, 4] if "reduce" in call else [3, 3]]


def test_a_loss_may_be_reduced_for_the_log_before_its_backward_pass(on):
    on.step("loss = model(x).sum()\nlogged = xm.all_reduce('sum', loss)\nloss.backward()")
    assert on.value("model.bias.grad.tolist(), logged.item() / loss.item() == world_size") == (
        [2, 2],
        True,
    )


def test_a_fit_refuses_them_too(nb):
    cell = """
        model = nn.Linear(2, 2).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        xm.optimizer_step(optimizer)
    """
    assert "`xm.optimizer_step` at cell line 4 has no gradient" in nb.fail(fit_cell(cell)).error
