"""`%%tpu_fit --time`: the chip's time beside public runs, and the host's beside a plain loop.

python benchmarks/step_time.py
"""

import statistics
from typing import NamedTuple

from harness import IMPORTS, fit_cell, notebook, row

SETUP = """
import functools, timm, torchvision.models as vision, transformers as hf
sgd = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=1e-4)
adam = torch.optim.AdamW
decoder = hf.LlamaConfig(
    vocab_size=3200, hidden_size=1024, intermediate_size=32768, num_hidden_layers=2,
    num_attention_heads=8, num_key_value_heads=4, use_cache=False, attn_implementation="eager")
bert = hf.BertConfig(
    hidden_size=1024, intermediate_size=4096, num_hidden_layers=24, num_attention_heads=16,
    attn_implementation="eager")
def loss_of(model, x):
    if x.is_floating_point():
        return F.cross_entropy(model(x), torch.zeros(len(x), dtype=torch.long, device=x.device))
    return model(x, labels=x).loss
"""
CELL = """
model = {0.model}.to(device, torch.{0.dtype}).train()
optimizer = {0.optimizer}(model.parameters())
x = torch.ones({0.shape}, dtype=torch.{kind}).to(device)
for _ in range(9):
    loss_of(model, x).backward()
    xm.optimizer_step(optimizer)
    optimizer.zero_grad()
    {end}
"""


class Run(NamedTuple):
    """A published training run, with the time that its step took on a real TPU."""

    flags: str
    model: str
    shape: tuple[int, ...]
    dtype: str
    optimizer: str
    milliseconds: float  # docs/benchmarks.md gives the sources

    def cell(self, end="torch_xla.sync()"):
        return CELL.format(self, kind=self.dtype if self.shape[2:] else "long", end=end)


def images(count):
    return count, 3, 224, 224


RESNET = "vision.resnet50()"
VIT = "timm.create_model('vit_small_patch16_224', class_token=False, global_pool='avg')"
RUNS = [
    Run("--tpu v4-8", RESNET, images(128), "float32", "sgd", 72.1),
    Run("--tpu v3-8", RESNET, images(128), "float32", "sgd", 232),
    Run("--tpu v4-8 --cores 1", "hf.LlamaForCausalLM(decoder)", (16, 512), "float32", "adam", 109),
    Run("--tpu v5e-4", RESNET, images(64), "bfloat16", "sgd", 60.4),
    Run("--tpu v3-8 --cores 1", "vision.resnet152()", images(384), "bfloat16", "sgd", 1160),
    Run("--tpu v3-8", RESNET, images(128), "bfloat16", "sgd", 127),
    Run("--tpu v3-8", VIT, images(128), "float32", "adam", 210),
    Run("--tpu v3-8", "hf.BertForMaskedLM(bert)", (8, 512), "float32", "adam", 990),
]
# The clock stops before the step is dropped, so that nothing is compiled or run.
DROP = """ended.append(time.perf_counter())
    torch_xla._XLAC._clear_pending_irs(str(device))
    began.append(time.perf_counter())"""


def chips(nb):
    row("Model", "TPU", "Batch", "Weights", "Real, ms", "Chip, ms", "Error", "With the host, ms")
    row(*["---"] * 8)
    for run in RUNS:
        nb.run(fit_cell(run.cell(), f"--no-compile --time {run.flags}"))
        chip, whole = nb.value("fit.seconds_per_step * 1e3, fit.timing.seconds * 1e3")
        figures = run.milliseconds, f"{chip:.1f}", f"{chip / run.milliseconds - 1:+.0%}"
        row(run.model, run.flags, run.shape[0], run.dtype, *figures, f"{whole:.0f}")


def hosts(nb):
    row("Model", "Our tracing time, ms", "A plain loop's, ms", "Ratio")
    row(*["---"] * 4)
    for run in (RUNS[0], RUNS[2], RUNS[6]):
        nb.run(fit_cell(run.cell(), "--no-compile --time --cores 1"))
        ours = nb.value("fit.timing.tracing_seconds * 1e3")
        with notebook() as plain:
            plain.run(f"{IMPORTS}{SETUP}device, began, ended = torch_xla.device(), [], []")
            plain.run(run.cell(DROP))
            theirs = 1e3 * statistics.mean(plain.value("[b - a for a, b in zip(began, ended[1:])]"))
        row(run.model, f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.2f}")


if __name__ == "__main__":
    with notebook() as nb:
        nb.run(IMPORTS + SETUP)
        chips(nb)
        print()
        hosts(nb)
