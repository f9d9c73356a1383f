"""Whether the first advice works when it is applied exactly as printed.

Each cell is rehearsed, gets its sized advice, is changed as that says, and is rehearsed again.
With the recorded steps, the advice for four times a batch that failed is held against the
compiler's own verdicts.

    python benchmarks/pasted_advice.py [--only PATTERN] [--recorded FOLDER]
"""

import argparse
import contextlib
import json
import re
import time
from pathlib import Path

from harness import IMPORTS, notebook, row
from pasted_cases import CASES, PRELUDE
from pasting import paste, printed_advice

from xla_magics.base.figures import format_bytes

# So that a step which is too large for the host fails at once.
CAP = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (16 << 30,) * 2)"
RECORDED_CELL = """%%tpu_step --cores 1 --tpu {tpu}
model = {model}.to(device).train()
optimizer = torch.optim.AdamW(model.parameters())
sample = torch.ones({shape}, dtype=torch.{dtype})
for x in DataLoader([sample] * 3 * BATCH, BATCH):
    optimizer.zero_grad()
    loss = model(x.to(device))
    if os.path.exists("armed"):  # as a chip would, with no figure that could help
        os.remove("armed")
        raise RuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm.")
    loss.backward()
    xm.optimizer_step(optimizer, barrier=True)"""


@contextlib.contextmanager
def advised(setup, cell):
    """A kernel in which the cell did not fit, what it showed, and the seconds of the sizing."""
    with notebook() as nb:
        for code in (CAP, IMPORTS, *setup):
            nb.run(code)
        nb.start(cell)
        nb.read(until="Sizing the changes", timeout=900)
        start = time.monotonic()
        yield nb, nb.read(timeout=900), time.monotonic() - start


def batch_in(words):
    found = re.search(r"to (\d+), and update once in (\d+) batches", words)
    return (int(found[1]), int(found[2])) if found else (0, 0)


def pasted(case):
    with advised((PRELUDE, case.notebook), case.cell) as (nb, output, seconds):
        before = re.findall(r"Needs at least ([\d.]+ .iB)", output.text)[-1]
        words, blocks = printed_advice(output)
        nb.start(paste(nb, blocks, case.notebook, case.cell))
        rerun = nb.read(timeout=1800)
        status, steps, needed, capacity = nb.value(
            "(r := xla_magics.last_run()).status, r.steps, r.estimate.needed_bytes, "
            "r.estimate.capacity_bytes"
        )
    batch, updates = batch_in(words)
    holds = (status, steps, batch * updates) == ("ok", 2, case.batch) and needed < capacity
    promised = re.search(r"about ([\d.]+ .iB)", words)
    figures = before, f"{batch} x {updates}", promised and promised[1], format_bytes(needed)
    row(case.name, *figures, f"{seconds:.0f} s", "holds" if holds else "FAILS")
    if not holds:
        print(words, *blocks, rerun.text, sep="\n")
    return holds


def bracketed(folder, fitted, failed):
    batch, *shape = failed["shape"]
    cell = RECORDED_CELL.format(**failed | {"shape": shape}, dtype="float" if shape[1:] else "long")
    models = f"sys.path.append({str(folder)!r}); from models import *"
    setup = models, f"BATCH = {4 * batch}", "open('armed', 'w').close()"
    with advised(setup, cell) as (_, output, seconds):
        advice = batch_in(printed_advice(output)[0])[0]
    holds = fitted["shape"][0] / 2 <= advice < batch
    figures = 4 * batch, f"{fitted['shape'][0]} ({batch})", advice, f"{seconds:.0f} s"
    row(failed["model"].partition("(")[0], failed["tpu"], *figures, "holds" if holds else "FAILS")
    return holds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="the cases whose names match")
    parser.add_argument("--recorded", type=Path, help="with recorded.json and its models.py")
    args = parser.parse_args()
    if args.recorded:
        steps = json.loads((args.recorded / "recorded.json").read_text())[-10:]
        pairs = (
            p
            for p in zip(steps[::2], steps[1::2], strict=True)
            if re.search(args.only, p[0]["model"])
        )
        row("model", "TPU", "from", "fitted (failed)", "advice", "sizing", "")
        results = [bracketed(args.recorded.resolve(), *pair) for pair in pairs]
    else:
        row("cell", "needed", "advice", "promised", "then needs", "sizing", "")
        results = [pasted(case) for case in CASES if re.search(args.only, case.name)]
    print(f"{sum(results)} of {len(results)} hold")
    return not all(results)


if __name__ == "__main__":
    raise SystemExit(main())
