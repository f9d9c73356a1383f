"""`%%tpu_fit`'s time beside one full compile of the same step, and its RAM on a 9B model.

    python benchmarks/fit_speed.py

Every answer starts from an empty cache. It takes libtpu, about fifteen minutes and 4 GiB of RAM.
"""

import contextlib
import tempfile
import threading

import psutil
from harness import IMPORTS, fit_cell, notebook, row, seconds

from xla_magics.base.figures import GIB

CELL = """
model = {model}.to(device).train()
optimizer = torch.optim.AdamW(model.parameters())
for step in range(100):
    x, y = {batch}.to(device), torch.zeros(BATCH, dtype=torch.long).to(device)
    {loss}.backward()
    optimizer.step()
    optimizer.zero_grad()
    torch_xla.sync()
"""
RESNET = (
    "from torchvision.models import resnet50\nBATCH = 128",
    CELL.format(
        model="resnet50()",
        batch="torch.zeros(BATCH, 3, 224, 224)",
        loss="F.cross_entropy(model(x), y)",
    ),
)
BERT = (
    "from transformers import BertConfig, BertForSequenceClassification\nBATCH = 32",
    CELL.format(
        model="BertForSequenceClassification(BertConfig(attn_implementation='eager'))",
        batch="torch.ones(BATCH, 512, dtype=torch.long)",
        loss="model(x, labels=y).loss",
    ),
)
GEMMA = (
    """
import peft, transformers, torch_xla.distributed.spmd as xs
transformers.Gemma2Config(
    hidden_size=3584, intermediate_size=14336, num_hidden_layers=42, num_attention_heads=16,
    num_key_value_heads=8, dtype="bfloat16", use_cache=False,
).save_pretrained("gemma")
loader = DataLoader(torch.ones(4000, 512, dtype=torch.long), 8)
""",
    """
model = transformers.AutoModelForSequenceClassification.from_pretrained("gemma")
lora = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_proj", "v_proj"])
model = peft.get_peft_model(model, lora).to(device).train()
for weight in model.parameters():
    if weight.numel() > 2**20:
        xs.mark_sharding(weight, mesh, ("data", None))
optimizer = torch.optim.AdamW(weight for weight in model.parameters() if weight.requires_grad)
rows = xs.ShardingSpec(mesh, ("data", None))
for epoch in range(3):
    for x in pl.MpDeviceLoader(loader, device, input_sharding=rows):
        model(x, labels=x[:, 0]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        for x in pl.MpDeviceLoader(loader, device, input_sharding=rows):
            model(x).logits.cpu()
""",
)


def ask(setup, cell, flags):
    """The seconds in all, those of the compiles, and the other cells of a row."""
    with tempfile.TemporaryDirectory() as cache, notebook(XLA_MAGICS_CACHE=cache) as nb:
        nb.run(IMPORTS + setup)
        if flags == "--finish":  # its early compile is then cached, and is not counted as full
            nb.run(fit_cell(cell, ""))
        done, readings = threading.Event(), [0]

        def watch():
            while not done.wait(1):
                with contextlib.suppress(psutil.Error):
                    readings.append(sum(each.memory_full_info().pss for each in nb.descendants()))

        threading.Thread(target=watch, daemon=True).start()
        total = seconds(nb, fit_cell(cell, flags))
        done.set()
        need, count, compiling = nb.value(
            "fit.needed_bytes, fit.compile_count, fit.compile_seconds"
        )
        return total, compiling, [f"{need / GIB:.2f} GiB", count, f"{max(readings) / GIB:.1f} GiB"]


def main():
    row("Question", "Need", "Compiles", "Host RAM", "Time", "Full compile", "Ratio")
    row(*["---"] * 7)
    for name, case in {"ResNet-50": RESNET, "BERT-base": BERT}.items():
        _, full, figures = ask(*case, "--finish")
        row(f"{name}, `--finish`", *figures, "", f"{full:.0f} s", "")
        for question, flags in {"verdict": "", "search": "--batch BATCH"}.items():
            total, _, figures = ask(*case, flags)
            row(f"{name}, {question}", *figures, f"{total:.0f} s", "", f"{total / full:.2f}")
    total, _, figures = ask(*GEMMA, "--spmd")
    row("Gemma 2 9B with LoRA, verdict", *figures, f"{total:.0f} s", "", "")


if __name__ == "__main__":
    main()
