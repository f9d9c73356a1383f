"""Code pasted from older notebooks."""

import pytest

XMP = "import torch_xla.distributed.xla_multiprocessing as xmp\n"


@pytest.mark.parametrize(
    "launch",
    ["xmp.spawn(main, args=(5,), nprocs=8, start_method='fork')", "torch_xla.launch(main, (5,))"],
)
def test_a_launcher_inside_the_cell_runs_its_function_once_on_each_core(nb, launch):
    nb.run(
        XMP + "calls = []\n"
        "def main(index, flags):\n"
        "    calls.append((index, flags, xm.get_ordinal(), xm.xrt_world_size()))"
    )
    nb.step(launch, "--out calls")
    assert nb.value("calls") == [[(0, 5, 0, 2)], [(1, 5, 1, 2)]]


def test_one_process_is_asked_for_with_a_flag(nb):
    cell = XMP + "xmp.spawn(abs, nprocs=1)"
    assert "--cores 1" in nb.step(cell).stderr
    assert "nprocs" not in nb.step(cell, cores=1).stderr


def test_a_finding_names_the_line_in_the_function_that_the_cell_calls(nb):
    nb.run("""
        def train():
            model = nn.Linear(2, 2).to(device)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for _ in range(30):
                loss = model(torch.randn(1, 2).to(device) + rank).sum()
                loss.backward()
                loss.item()
                xm.optimizer_step(optimizer, barrier=True)
    """)
    assert "], line 7, in `train`, called from cell line 2" in nb.step("train()").text
    assert nb.value("[(f.kind, f.line) for f in xla_magics.last_run().findings]") == [
        ("host_sync", 2)
    ]


def test_a_list_by_rank_that_is_taken_for_the_model_points_to_its_first(nb):
    nb.step("model = nn.Linear(2, 2)", "--out model")
    hint = nb.fail("model.state_dict()").stderr
    assert "`model[0]`" in hint and "%tpu_pull model" in hint
    assert nb.fail("[].state_dict()").stderr == ""


def test_xla_use_bf16_in_the_cell_gets_the_line_to_write_instead(nb):
    assert 'torch.autocast("xla"' in nb.step("os.environ['XLA_USE_BF16'] = '1'").stderr


def test_the_wrapper_and_the_executor_share_one_lock_across_the_cores(nb):
    nb.run(XMP + "wrapped, serial = xmp.MpModelWrapper(nn.Linear(2, 2)), xmp.MpSerialExecutor()")
    nb.step(
        """
        def timed():
            start = time.time()
            time.sleep(0.3)
            return start, time.time()
        weight = wrapped.to(device).weight.tolist()
        xm.rendezvous("together")
        span = serial.run(timed)
        """,
        "--out weight,span",
    )
    first, second = sorted(nb.value("span"))
    assert first[1] <= second[0] and nb.value("weight[0] == weight[1]")
