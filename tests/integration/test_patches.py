"""patches.txt lists all that we change in other libraries. CI checks it on every locked version."""

import importlib.util
from pathlib import Path

from kernel import IMPORTS, Kernel

LISTED = set(Path(__file__).with_name("patches.txt").read_text().splitlines())
TOUCH_EVERYTHING = """
import importlib.util
import IPython.display, torch_xla.distributed.fsdp, torch_xla.distributed.spmd
if importlib.util.find_spec("lightning"):
    import accelerate, lightning, tqdm.notebook, transformers.trainer
list(pl.MpDeviceLoader(DataLoader([1]), device))
"""
TARGETS = "sorted(sys.modules['xla_magics.base.patching'].targets)"
ON_A_CORE = """
from xla_magics.xla.probes import counters
counters.check(device)
if importlib.util.find_spec("lightning"):
    lightning.Trainer(accelerator="tpu", logger=False).strategy.teardown()
"""
IN_A_TRACE = """
if importlib.util.find_spec("lightning"):
    import timm, torchvision, transformers.modeling_utils, transformers.trainer_callback
    from xla_magics.integrations.huggingface_hub import HuggingFaceHub
    from xla_magics.sharing.values.reductions import new_instance
    HuggingFaceHub().go_offline()
    new_instance(transformers.modeling_utils.PreTrainedModel)
"""
OPTIONAL = (
    "accelerate",
    "huggingface_hub",
    "lightning",
    "safetensors",
    "timm",
    "torchvision",
    "tqdm",
    "transformers",
)
FOR_TORCHVISION = "torch.nn.modules.module.Module.load_state_dict"


def test_every_patch_finds_its_target_and_is_listed(tmp_path):
    with Kernel(tmp_path) as nb:
        nb.run(IMPORTS)
        nb.step(TOUCH_EVERYTHING + ON_A_CORE)
        found = set(nb.on_cores(TARGETS)[0])
        nb.run("os.environ['XLA_MAGICS_THREADS'] = '1'")
        found |= set(nb.on_cores(TARGETS, "--fresh")[0])
        nb.run(f"os.environ['XDG_CACHE_HOME'] = '{tmp_path}/cache'")  # where a trace may write
        report = f"\nopen('cache/traced', 'w').write('\\n'.join({TARGETS}))"
        assert "ran no step" in nb.fail(f"%%tpu_fit{TOUCH_EVERYTHING}{IN_A_TRACE}{report}").text
        nb.step("pass", cores=0)
        found |= set(nb.value(TARGETS))  # the kernel's own
    found |= set((tmp_path / "cache/traced").read_text().splitlines())
    found = {t for t in found if not t.startswith("IPython.core")}  # where depends on its version
    absent = tuple(name for name in OPTIONAL if not importlib.util.find_spec(name))
    if "torchvision" in absent:
        absent += (FOR_TORCHVISION,)
    assert found == {target for target in LISTED if not target.startswith(absent)}
