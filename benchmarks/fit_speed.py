"""`%%tpu_fit` on ResNet-50 and BERT-base: its verdicts, and its time beside the compiler's.

    python benchmarks/fit_speed.py

It starts from an empty cache, and takes about fifteen minutes and 4 GiB of RAM.
"""

import subprocess
import sys
import tempfile
import time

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
    "from torchvision.models import resnet50",
    CELL.format(
        model="resnet50()",
        batch="torch.zeros(BATCH, 3, 224, 224)",
        loss="F.cross_entropy(model(x), y)",
    ),
)
BERT = (
    "from transformers import BertConfig, BertForSequenceClassification",
    CELL.format(
        model="BertForSequenceClassification(BertConfig(attn_implementation='eager'))",
        batch="torch.ones(BATCH, 512, dtype=torch.long)",
        loss="model(x, labels=y).loss",
    ),
)
# With the temporaries in GiB that libtpu 0.0.17 gives for the step when it is traced by hand.
CASES = [
    ("ResNet-50", *RESNET, 128, 8.32),
    ("BERT-base", *BERT, 16, 5.98),
    ("BERT-base", *BERT, 32, 12.19),
    ("BERT-base", *BERT, 64, 20.74),
]


def import_seconds(imports):
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", IMPORTS + imports], check=True)
    return time.perf_counter() - start


def main():
    titles = ["Model", "Batch", "Verdict", "Temporaries", "By hand", "Time", "Compile + imports"]
    row(*titles, "Ratio", "Compiles on a repeat")
    row(*["---"] * 9)
    with tempfile.TemporaryDirectory() as cache, notebook(XLA_MAGICS_CACHE=cache) as nb:
        for name, imports, cell, batch, reference in CASES:
            nb.run(f"{IMPORTS}{imports}\nBATCH = {batch}")
            total = seconds(nb, fit_cell(cell, "--cores 1"))
            fits, temporaries = nb.value("fit.fits, fit.split.temporaries")
            bare = nb.value("fit.compile_seconds") + import_seconds(imports)
            nb.fit(cell, "--cores 1")
            row(
                *(name, batch, "fits" if fits else "does not fit"),
                *(f"{temporaries / GIB:.2f} GiB", f"{reference:.2f} GiB"),
                *(f"{total:.0f} s", f"{bare:.0f} s", f"{total / bare:.2f}"),
                nb.value("fit.compile_count"),
            )


if __name__ == "__main__":
    main()
