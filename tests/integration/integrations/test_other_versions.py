"""A library in which our patches' targets have moved still imports, and the user is told."""

import os

from kernel import IMPORTS, Kernel

# It has `gather_for_metrics`, and none of what we patch.
ACCELERATE = """
class Accelerator:
    def gather_for_metrics(self, rows):
        return rows
"""
TRAINING = """
from accelerate import Accelerator
model = nn.Linear(2, 2).to(device)
model(torch.ones(2).to(device)).sum().backward()
torch_xla.sync()
"""
MOVED = "`accelerate.launchers`"


def test_the_user_hears_once_and_only_a_wrong_result_is_refused(tmp_path):
    libraries = tmp_path / "site-packages"
    (libraries / "accelerate").mkdir(parents=True)
    (libraries / "accelerate/__init__.py").write_text("from .accelerator import Accelerator")
    (libraries / "accelerate/accelerator.py").write_text(ACCELERATE)
    path = os.pathsep.join([str(libraries), os.environ.get("PYTHONPATH", "")])
    with Kernel(tmp_path, PYTHONPATH=path) as nb:
        nb.run(IMPORTS)
        # The launcher imports it, so the patches fail before the cell starts.
        assert nb.step(TRAINING).text.count(MOVED) == 1
        assert MOVED not in nb.step(TRAINING).text
        refusal = nb.failing_step("Accelerator().gather_for_metrics([1])").error
        assert "`accelerate.data_loader`" in refusal
        assert nb.value("__import__('accelerate').Accelerator().gather_for_metrics([1])") == [1]
        assert nb.fit(TRAINING).text.count(MOVED) == 1
        assert nb.fail("%%tpu_fit\nfrom accelerate import notebook_launcher").text.count(MOVED) == 1
