"""The code that advice gives to paste, in each framework's own terms.

It uses the names that most notebooks have. A function returns None where we have no code for the
user's library.
"""

import re

from xla_magics.base.magic_line import StepLine
from xla_magics.diagnose.case import Case

# The names that a snippet takes the notebook to have.
_PLACEHOLDERS = (
    "BATCH", "model", "optimizer", "loader", "dataset", "loss_fn", "x", "y", "tokenizer", "texts"
)  # fmt: skip


def set_batch(case: Case, batch: int | None, divisor: int) -> str:
    """Return the code that sets the batch, or divides it where the new one is not known."""
    name = case.batch_name
    if batch is None:
        return f"{name} = max(1, {name} // {divisor})  # run once, then rebuild the loader"
    if case.facts.batch_spelling:
        return case.facts.batch_spelling.set_to(batch)
    if case.framework and (keyword := case.framework_batch_keyword):
        return case.framework.settings_code(f"{keyword}={batch}")
    return f"{name} = {batch}  # then rebuild the loader"


def accumulate(case: Case, batch: int | None, steps: int) -> str:
    """Return the code that updates once in `steps` batches."""
    if case.framework:
        return case.framework.accumulation_code(batch, steps)
    if case.dialect == "tensorflow":
        return (
            "import keras  # version 3\n\n"
            f"optimizer = keras.optimizers.AdamW(gradient_accumulation_steps={steps})"
        )
    if case.dialect == "jax":
        return f"import optax\n\noptimizer = optax.MultiSteps(optimizer, every_k_schedule={steps})"
    if case.on_gpu:
        return _ACCUMULATING_LOOP.format(steps=steps, update="optimizer.step()")
    return accumulating_loop(steps, case.facts.spmd)


def accumulating_loop(steps: int, spmd: bool) -> str:
    """Return a plain torch_xla loop that updates once in `steps` batches."""
    update = "xm.optimizer_step(optimizer)  # the only all-reduce"
    imports = "import torch_xla\nimport torch_xla.core.xla_model as xm\n\n"
    if spmd:
        update = "optimizer.step()"
        imports = "import torch_xla\n\n"
    sync = "\n    torch_xla.sync()  # without it, the micro-batches are one graph and save nothing"
    return imports + _ACCUMULATING_LOOP.format(steps=steps, update=update) + sync


_ACCUMULATING_LOOP = """\
ACCUMULATE = {steps}
optimizer.zero_grad()
for i, (x, y) in enumerate(loader):
    group = min(ACCUMULATE, len(loader) - i + i % ACCUMULATE)  # the last may be short
    loss = loss_fn(model(x.to(device)), y.to(device))
    (loss / group).backward()
    if i % ACCUMULATE == group - 1:
        {update}
        optimizer.zero_grad()"""


def precision_setting(case: Case) -> str | None:
    """Return the framework's keyword argument for 16 bits, if a framework drives the training."""
    return case.framework.precision_setting(case.on_gpu) if case.framework else None


def mixed_precision(case: Case) -> str | None:
    if framework := case.framework:
        return framework.settings_code(framework.precision_setting(case.on_gpu))
    if case.dialect == "tensorflow":
        policy = "mixed_float16" if case.on_gpu else "mixed_bfloat16"
        return (
            "import tensorflow as tf\n\n"
            f'tf.keras.mixed_precision.set_global_policy("{policy}")  # before building the model'
        )
    if case.dialect == "jax":
        return None
    return _GPU_AUTOCAST if case.on_gpu else _XLA_AUTOCAST


_XLA_AUTOCAST = """\
import torch

with torch.autocast("xla", dtype=torch.bfloat16):  # the forward pass only
    loss = loss_fn(model(x), y)
loss.backward()"""

_GPU_AUTOCAST = """\
import torch

scaler = torch.amp.GradScaler(device.type)
for x, y in loader:
    optimizer.zero_grad()
    with torch.autocast(device.type, dtype=torch.float16):
        loss = loss_fn(model(x.to(device)), y.to(device))
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()"""


def half_precision_weights(case: Case) -> str | None:
    if case.framework and (setting := case.framework.half_weights_setting):
        return case.framework.settings_code(setting)
    return _BFLOAT16_WEIGHTS if case.uses_torch else None


_BFLOAT16_WEIGHTS = """\
import torch

model = model.to(torch.bfloat16).to(device)  # cast first; create the optimizer afterwards
x = x.to(torch.bfloat16) if x.is_floating_point() else x  # for each batch"""


def lighter_optimizer(case: Case) -> str | None:
    if case.framework and (setting := case.framework.lighter_optimizer_setting):
        return case.framework.settings_code(setting)
    return _ADAFACTOR if case.uses_torch else None


# torch.optim.Adafactor reads values on the host for every parameter, which stalls a TPU.
_ADAFACTOR = """\
from transformers.optimization import Adafactor

optimizer = Adafactor(model.parameters(), lr=1e-4, relative_step=False, scale_parameter=False)"""

FREEZE = """\
import torch

parameters = list(model.parameters())
for parameter in parameters[: len(parameters) * 3 // 4]:  # all but the last quarter
    parameter.requires_grad_(False)
optimizer = torch.optim.AdamW([p for p in parameters if p.requires_grad], lr=1e-4)"""

SHARD = """\
# In a cell that starts with %%tpu_step --spmd, which provides mesh and device.
import torch
import torch_xla
import torch_xla.distributed.spmd as xs


def shard(tensor, axis):
    xs.mark_sharding(tensor, mesh, tuple("data" if i == axis else None for i in range(tensor.ndim)))
    return tensor


model = model.to(device)
for weight in model.parameters():
    if weight.ndim > 1:
        shard(weight, weight.shape.index(max(weight.shape)))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)  # its state follows the weights
for x, y in loader:  # one loader, with the global batch and no DistributedSampler
    optimizer.zero_grad()
    loss_fn(model(shard(x.to(device), 0)), shard(y.to(device), 0)).backward()
    optimizer.step()
    torch_xla.sync()"""


def checkpointing(case: Case) -> str | None:
    if not case.uses_torch:
        return None
    if case.on_gpu:
        return _CHECKPOINT.format(origin="torch.utils.checkpoint import checkpoint")
    return XLA_CHECKPOINT


_CHECKPOINT = """\
from functools import partial

from torch import nn
from {origin}


def recompute(forward, x, *args, **kwargs):
    if not x.requires_grad:  # checkpointing would drop this block's gradients
        return forward(x, *args, **kwargs)
    return checkpoint(partial(forward, **kwargs), x, *args, use_reentrant=True)


stacks = [m for m in model.modules() if isinstance(m, (nn.ModuleList, nn.Sequential))]
for block in max(stacks, key=lambda m: len(list(m.parameters()))):  # the repeated blocks
    block.forward = partial(recompute, block.forward)
if hasattr(model, "config"):
    model.config.use_cache = False  # a Hugging Face cache would be filled twice"""
XLA_CHECKPOINT = _CHECKPOINT.format(
    origin="torch_xla.utils.checkpoint import checkpoint  # torch's own fails on XLA"
)

SYNC = """\
import torch_xla

for x, y in loader:
    loss = loss_fn(model(x.to(device)), y.to(device))  # the body of your loop
    torch_xla.sync()  # last in every iteration, in evaluation and accumulation too"""

KEEP_ON_HOST = """\
import torch_xla.core.xla_model as xm

kept = []  # before the loop
xm.add_step_closure(lambda value: kept.append(value.cpu()), args=(loss.detach(),))  # inside it"""

FEWER_PREFETCHED = """\
import torch_xla.distributed.parallel_loader as pl

device_loader = pl.MpDeviceLoader(loader, device, loader_prefetch_size=2, device_prefetch_size=1)"""

EXPANDABLE_SEGMENTS = """\
import os

os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"  # before the first CUDA call"""


def shorter_sequences(length: int) -> str:
    return (
        f"MAX_LENGTH = {length}\n"
        'tokens = tokenizer(texts, max_length=MAX_LENGTH, truncation=True, padding="max_length")'
    )


def smaller_images(height: int, width: int) -> str:
    return (
        "from torchvision import transforms\n\n"
        f"resize = transforms.Resize(({height}, {width}))  # in the data set's transform"
    )


def loader_workers(case: Case, workers: int) -> str:
    if case.framework and (keyword := case.framework.workers_keyword):
        return case.framework.settings_code(f"{keyword}={workers}")
    batch = case.facts.batch_name or case.facts.batch or "BATCH"
    return (
        "from torch.utils.data import DataLoader\n\n"
        f"loader = DataLoader(dataset, batch_size={batch}, num_workers={workers})"
        "  # keep your sampler"
    )


LOAD_ONCE = """\
import torch_xla.distributed.xla_multiprocessing as xmp

wrapped = xmp.MpModelWrapper(model)  # once, in the notebook
model = wrapped.to(device)  # on each core, in turns; create the optimizer afterwards"""

MEMORY_MAP = """\
import numpy as np

data = np.load("data.npy", mmap_mode="r")  # saved once with np.save; read as it is used"""

COUNT_OOM_KILLS = """\
from pathlib import Path

print([line for line in Path("/proc/vmstat").read_text().splitlines() if "oom_kill" in line])"""

CLEAR_PRESETS = """\
import os

for name in ("TPU_PROCESS_ADDRESSES", "CLOUD_TPU_TASK_ID"):  # before starting the cores
    os.environ.pop(name, None)"""

LAUNCH = """\
import torch_xla


def main(index):
    device = torch_xla.device()  # first use of the device: here, never outside
    print(index, device)


torch_xla.launch(main, start_method="fork")  # all cores; there is no nprocs to pass"""

SHOW_VERSIONS = """\
from importlib.metadata import version

print(version("torch"), version("torch_xla"))  # the first two numbers must agree"""

SHOW_LIBRARY_FOLDER = """\
import sysconfig

print(sysconfig.get_config_var("LIBDIR"))"""

STATE_ON_HOST = "state = {name: tensor.cpu() for name, tensor in model.state_dict().items()}"

NO_GRADIENTS = """\
import torch

with torch.no_grad():  # around the whole evaluation loop
    predictions = model(x)"""

SMALLER_PREDICTIONS = """\
def keep_classes(logits, labels):  # Trainer(..., preprocess_logits_for_metrics=keep_classes)
    return (logits[0] if isinstance(logits, tuple) else logits).argmax(-1)"""


def step_line(old: str | None, flag: str, value: int | None = None) -> str:
    """Return the cell's own first line, with this flag in place of any earlier use of it."""
    return str(StepLine.parse(old).with_flag(flag, value))


def placeholders_in(code: str) -> list[str]:
    """Return the names that a snippet takes to be the notebook's own."""
    code = re.sub(r"#.*", "", code)
    return [name for name in _PLACEHOLDERS if re.search(rf"(?<![\w.]){name}\b(?!=)", code)]
