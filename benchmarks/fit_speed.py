"""`%%tpu_fit`'s time beside the imports that any trace needs, its RAM, and how sizing grows.

python benchmarks/fit_speed.py
"""

import contextlib
import functools
import math
import threading
import timeit

import psutil
from harness import IMPORTS, fit_cell, notebook, row, seconds

from xla_magics.base.figures import GIB
from xla_magics.fit.hlo import estimate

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
        model="BertForSequenceClassification(BertConfig(num_hidden_layers=LAYERS))",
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
QWEN = (
    """
import peft, transformers, torch_xla.distributed.spmd as xs
transformers.Qwen2Config(
    vocab_size=152064, hidden_size=3584, intermediate_size=18944, num_hidden_layers=28,
    num_attention_heads=28, num_key_value_heads=4, dtype="bfloat16", use_cache=False,
).save_pretrained("qwen")
loader = DataLoader(torch.ones(4000, 512, dtype=torch.long), 8)
""",
    """
model = transformers.AutoModelForCausalLM.from_pretrained("qwen")
model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
for weight in model.to(device).train().parameters():
    if weight.dim() == 2 and not weight.requires_grad:
        xs.mark_sharding(weight, mesh, ("data", None))
optimizer = torch.optim.AdamW(weight for weight in model.parameters() if weight.requires_grad)
batches = pl.MpDeviceLoader(loader, device, input_sharding=xs.ShardingSpec(mesh, ("data", None)))
for x in batches:
    model(x, labels=x).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
model.eval()
with torch.no_grad():
    guesses = [model(x).logits[:, -1].argmax(-1).cpu() for x in batches]
""",
)


def ask(question, setup, cell, flags, target):
    with notebook() as nb:
        imports = seconds(nb, IMPORTS + setup)
        done, readings = threading.Event(), [0]

        def watch():
            while not done.wait(1):
                with contextlib.suppress(psutil.Error):
                    readings.append(sum(each.memory_full_info().pss for each in nb.descendants()))

        threading.Thread(target=watch, daemon=True).start()
        total = seconds(nb, fit_cell(cell, f"--no-compile {flags}"))
        done.set()
        need, temporaries = nb.value("fit.needed_bytes, fit.split.temporaries")
    sizes = (f"{size / GIB:.2f} GiB" for size in (need, temporaries, max(readings)))
    row(question, *sizes, f"{total:.0f} s", f"{imports:.0f} s", f"{total / imports:.1f}", target)


def growth():
    with notebook() as nb:
        nb.run(IMPORTS + BERT[0])
        graphs = []
        for layers in (12, 120):
            nb.run(f"LAYERS = {layers}")
            graphs.append(max(nb.trace(BERT[1]).graphs, key=lambda graph: len(graph.hlo)))
    few, many = (len(graph.origins) for graph in graphs)
    print(
        f"\n{few:,} and {many:,} instructions: n log n grows {many * math.log(many, few) / few:.1f}"
    )
    for collector in ("gc.enable()", "gc.disable()"):
        calls = (functools.partial(estimate.estimate, graph.hlo) for graph in graphs)
        short, long = (min(timeit.repeat(call, collector, number=1)) for call in calls)
        print(f"After {collector}: {short:.2f} s and {long:.2f} s, {long / short:.1f} times")


def main():
    row("Question", "Need", "Temporaries", "Host RAM", "Time", "Imports", "Ratio", "Target")
    row(*["---"] * 8)
    ask("ResNet-50, batch 128", *RESNET, "", "15 s")
    ask("its search", *RESNET, "--batch BATCH", "45 s")
    ask("Gemma 2 9B, LoRA", *GEMMA, "--spmd", "90 s, 3 GiB")
    ask("Qwen2 7B, LoRA", *QWEN, "--spmd", "")
    growth()


if __name__ == "__main__":
    main()
