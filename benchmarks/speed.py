"""`%%tpu_step` and `%hbm_watch` beside their peers, in real kernels. Run it on an idle machine.

python benchmarks/speed.py [PART ...]    # the functions that are listed at the end
"""

import compileall
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
import tracemalloc
from pathlib import Path

from harness import IMPORTS, SESSION, notebook, row, seconds, step_cell

from xla_magics.base.figures import GIB, MIB, format_bytes, format_seconds
from xla_magics.training.events import DeviceMemory
from xla_magics.watch.timeline import Sample, Timeline
from xla_magics.watch.views.chart import Chart

ENGINES = """
import ipyparallel
cluster = ipyparallel.Cluster(n=8, engine_timeout=300, controller_location="127.0.0.1")
client = cluster.start_and_connect_sync()
client[:].execute("import torch_xla", block=True)
"""
MODEL = """
def timed_loop(device, width, steps, logs=False):
    model = nn.Sequential(
        nn.Conv2d(1, width, 3), nn.ReLU(), nn.Conv2d(width, width, 3), nn.ReLU(),
        nn.Flatten(), nn.Linear(width * 16, 10),
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    data = TensorDataset(torch.ones(16 * steps, 1, 8, 8), torch.ones(16 * steps, dtype=int))
    for step, (x, y) in enumerate(pl.MpDeviceLoader(DataLoader(data, 16), device)):
        if step == 5:
            start = time.perf_counter()
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        xm.optimizer_step(optimizer)
        if logs:
            xla_magics.log(loss=loss, lr=0.001)
    xm.wait_device_ops()
    print("per step", (time.perf_counter() - start) / (steps - 5))
"""
# Samples the cell's thread. Our wrappers pass the user's own work on in the lines that are skipped.
OWN_TIME = """
def own_time(device, width, steps, logs=False):
    import collections, linecache, signal
    passing_on = ("original(", "exec(", "run()", "launch()", "fetch()")
    spent, last = collections.Counter(), [time.thread_time()]
    def sample(_, frame):
        took = time.thread_time() - last[0]
        while frame and frame.f_globals.get("__name__", "").partition(".")[0] != "xla_magics":
            frame = frame.f_back
        line = frame and linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
        if line and not any(word in line for word in passing_on):
            spent[f"{frame.f_code.co_name}: {line.strip()}"] += took / steps
        last[0] = time.thread_time()
        signal.setitimer(signal.ITIMER_REAL, 0.0003)  # a repeating one would interrupt this
    signal.signal(signal.SIGALRM, sample)
    signal.setitimer(signal.ITIMER_REAL, 0.0003)
    timed_loop(device, width, steps, logs)
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    return spent
"""
# The cores skip torch_xla's search for JAX at every batch. That must not hide their overhead.
PLAIN = "torch_xla.debug.profiler.maybe_get_jax = lambda **_: None\n%unload_ext xla_magics"
ROUNDS = 21
LOGGED = 384  # the width at which a step takes about 25 ms
RELEASE, RELEASE_COMMIT = "0.2.0", "6591307"
RESNET = "import torchvision; model = torchvision.models.resnet50()"


def compare(what, ours, theirs, target):
    row(what, format_seconds(ours), format_seconds(theirs), f"{ours / theirs:.3f}", target)


def cells():
    with notebook() as nb:
        cold = seconds(nb, step_cell("pass", cores=8))
        rerun = seconds(nb, step_cell("x = 1", cores=8), repeats=50)
    with notebook() as nb:
        their_cold = seconds(nb, ENGINES)
        their_rerun = seconds(nb, "%%px\nx = 1", repeats=50)
        nb.run("client.close(); cluster.stop_cluster_sync()")
    compare("rerun on 8 cores; `%%px` on 8 engines", rerun, their_rerun, "0.333")
    compare("first cell; starting 8 engines and importing torch_xla", cold, their_cold, "0.2")


def step_time(nb, cell):
    return float(nb.run(cell).stdout.partition("per step")[2].split()[0])


def compare_in_turns(what, ours, theirs, target="1.02", rounds=ROUNDS):
    """In turns, so that the machine's drift reaches both alike. They also swap who goes first."""
    pairs = []
    for number in range(rounds):
        order = (ours, theirs) if number % 2 == 0 else (theirs, ours)
        times = {measure: measure() for measure in order}
        pairs.append((times[ours], times[theirs]))
    compare_pairs(what, pairs, target)


def compare_pairs(what, pairs, target):
    low, ratio, high = statistics.quantiles([a / b for a, b in pairs])
    times = (format_seconds(statistics.median(column)) for column in zip(*pairs, strict=True))
    row(what, *times, f"{ratio:.3f} (quartiles {low:.2f}, {high:.2f})", target)


@contextlib.contextmanager
def released_tree():
    """A folder with the latest release, from this repository's history."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(
            ["git", "archive", RELEASE_COMMIT], cwd=Path(__file__).parents[1]
        )
        subprocess.run(["tar", "-xC", folder], input=archive, check=True)
        compileall.compile_dir(f"{folder}/xla_magics", quiet=1)  # as ours is
        yield folder


def release():
    """The peer is the latest release."""
    with released_tree() as folder:

        def first_cell(**environment):
            with notebook(**environment) as nb:
                return seconds(nb, step_cell("pass", cores=8))

        what, first_of_theirs = f"; the same at {RELEASE}", lambda: first_cell(PYTHONPATH=folder)
        compare_in_turns(f"first cell{what}", first_cell, first_of_theirs, "1")
        with notebook() as ours, notebook(PYTHONPATH=folder) as theirs:
            assert theirs.value("__import__('xla_magics').__file__").startswith(folder)
            for name, before, cell in (
                ("rerun on 8 cores", "pass", step_cell("x = 1", cores=8)),
                ("one that reads a ResNet-50", RESNET, step_cell("model.training", cores=8)),
                ("that one on 1 core", "pass", step_cell("model.training", cores=1)),
            ):
                for nb in (ours, theirs):
                    nb.run(before)
                    seconds(nb, cell, 3)
                times = (lambda nb=nb, cell=cell: seconds(nb, cell, 5) for nb in (ours, theirs))
                compare_in_turns(name + what, *times, "1")


CHECKPOINTED = """
import shutil, torchvision
def checkpointed(epochs, batches):
    shutil.rmtree("ckpt", ignore_errors=True)
    model = torchvision.models.resnet50().to(device)
    head = nn.Linear(8, 8).to(device)
    optimizer, losses = torch.optim.AdamW(head.parameters()), []
    loader = pl.MpDeviceLoader(DataLoader(torch.ones(4 * batches, 8), 4), device)
    run = xla_magics.Checkpoint("ckpt", model=model, head=head, optimizer=optimizer)
    for epoch in run.epochs(epochs):
        model.train()
        for x in run.batches(loader):
            optimizer.zero_grad()
            (loss := head(x).sum()).backward()
            xm.optimizer_step(optimizer)
        losses.append(loss.item())
"""


def checkpoints():
    """A ResNet-50 is saved, beside a layer that trains. The peer saves only the listed parts."""
    with released_tree() as folder, notebook() as ours, notebook(PYTHONPATH=folder) as theirs:
        for nb in (ours, theirs):
            nb.run(IMPORTS + CHECKPOINTED)
        for name, size in (("5 epochs of 1 step, each saved", "5, 1"), ("1,000 steps", "1, 1000")):
            cell = step_cell(f"checkpointed({size})", cores=1)
            times = [lambda nb=nb, cell=cell: seconds(nb, cell) for nb in (ours, theirs)]
            for warm_up in times:
                warm_up()
            compare_in_turns(f"{name}, in a `Checkpoint`; the same at {RELEASE}", *times, "", 7)


def steps():
    with notebook() as ours, notebook() as plain:
        ours.run(IMPORTS + MODEL)
        plain.run(IMPORTS + MODEL + PLAIN)
        for name, size in (("a tiny step", "16, 400"), ("a larger step", "384, 60")):
            cell = f"timed_loop(torch_xla.device(), {size})"
            compare_in_turns(
                f"{name} on 1 core; the same loop in a plain kernel",
                lambda cell=cell: step_time(ours, step_cell(cell, cores=1)),
                lambda cell=cell: step_time(plain, cell),
            )


def hooks():
    with notebook() as nb:
        nb.run(IMPORTS + MODEL + OWN_TIME)
        for name, size in (("a tiny step", "16, 2000"), ("a larger step", "384, 400")):
            step = step_time(nb, step_cell(f"timed_loop(device, {size})", cores=1))
            [own] = nb.on_cores(f"sum(own_time(device, {size}).values())", cores=1)
            compare(f"our hooks' CPU time in {name}; the step", own, step, "0.02")


def logging():
    with notebook() as nb:
        nb.run(IMPORTS + MODEL + OWN_TIME)
        cells = [
            step_cell(f"timed_loop(device, {LOGGED}, 100, {logs})", cores=1) for logs in (1, 0)
        ]
        times = (lambda cell=cell: step_time(nb, cell) for cell in cells)
        compare_in_turns("a step that logs two values; one that does not", *times)
        own = [f"sum(own_time(device, {LOGGED}, 600, {logs}).values())" for logs in (1, 0)]
        [logs], [plain] = (nb.on_cores(each, cores=1) for each in own)
        compare("our CPU time for that; the step", logs - plain, step_time(nb, cells[1]), "0.02")

    def drawing(steps):
        """The same 300 samples, and the same axes."""
        timeline, chart, each = Timeline(), Chart(), steps // 300 + 1
        for second in range(300):
            series = [(step, 1 / (step + 99)) for step in range(second * each, (second + 1) * each)]
            timeline.add(Sample(second, {}, GIB, 2 * GIB, metrics={"loss": series, "lr": series}))

        def draw():
            chart.draw(timeline.samples(), curves=timeline.curves())

        draw()
        return lambda: timeit.timeit(draw, number=5) / 5

    compare_in_turns(
        "the chart after 100,000 steps; after 1,000", drawing(100_000), drawing(1000), "flat"
    )


def home():
    """The peer reads as many weights in a cell that brings nothing home."""
    make = "nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(16)))"
    change = "for p in {}.to(device).parameters(): p.data += 1\ntorch_xla.sync()\n"
    cells = (
        change.format("model"),
        change.format("own"),
        change.format("own") + "[p.cpu() for p in own.parameters()];",
        "model.to(device);",
    )
    with notebook() as nb:
        nb.run(f"{IMPORTS}\nmodel = {make}")
        nb.step(f"own = {make}", cores=1)
        rounds = [[seconds(nb, step_cell(c, cores=1)) for c in cells] for _ in range(ROUNDS + 1)]
    del rounds[0]  # it compiles
    pairs = [(ours - idle, read - idle) for ours, idle, read, _ in rounds]
    compare_pairs("256 MiB of weights coming home; their `.cpu()`", pairs, "2.5")
    _, idle, read, unchanged = map(statistics.median, zip(*rounds, strict=True))
    compare("a whole cell that leaves them unchanged; likewise", unchanged, read - idle, "")


def first_read():
    """The peer is the same read after `%tpu_pull`."""
    build = step_cell("import torchvision; model = torchvision.models.resnet50().to(device)")
    with notebook() as nb:

        def read(first_line):
            nb.run(build)
            return seconds(nb, f"{first_line}\nlen(model.state_dict())")

        compare_in_turns(
            "the first read of a step's ResNet-50, from 2 cores; `%tpu_pull`",
            lambda: read("pass"),
            lambda: read("%tpu_pull model"),
            "",
            7,
        )


def variables():
    """Each is a list, which has an identity to keep, and each is assigned anew before the cell."""

    def send(count):
        names = [f"v{number}" for number in range(count)]
        nb.run("\n".join(f"{name} = [time.time()]" for name in names))
        return seconds(nb, step_cell(f"total = len([{', '.join(names)}])"))

    with notebook() as nb:
        nb.run(IMPORTS)
        send(2500)
        compare_in_turns(
            "sending 2,500 reassigned variables; 250",
            lambda: send(2500),
            lambda: send(250),
            "15",
            7,
        )


def lists():
    """A list of 500,000 dicts, on 2 cores: as many as can run at once here."""
    plain, reading = step_cell("x = 1"), step_cell("x = len(rows)")
    with notebook() as nb, notebook() as without:
        nb.run("import pickle, timeit; rows = [{'id': n, 'label': n % 3} for n in range(500_000)]")
        seconds(nb, reading, 2)
        seconds(without, plain, 2)
        compare_in_turns(
            "a step that does not touch 500,000 dicts; one on cores without them",
            lambda: seconds(nb, plain, 5),
            lambda: seconds(without, plain, 5),
            "2",
        )
        compare_in_turns(
            "a step that reads them; one `pickle.dumps`",
            lambda: seconds(nb, reading),
            lambda: nb.value("timeit.timeit(lambda: pickle.dumps(rows), number=1)"),
            "2.5",
        )


def total_pss(nb):
    return sum(process.memory_full_info().pss for process in (nb.process, *nb.descendants()))


def sharing():
    for kind, make, copy in (
        ("array", "np.random.rand(2**27)", "big.copy()"),
        ("tensor", "torch.rand(2**28)", "big.clone()"),
    ):
        with notebook() as nb:
            nb.run(f"{IMPORTS}\nbig = {make}")
            nb.step("torch.ones(2**20).sum(), np.ones(9).sum();", cores=8)
            idle = seconds(nb, step_cell("pass", cores=8), 9)
            before = total_pss(nb)
            nb.step("big.sum();", cores=8)
            added = total_pss(nb) - before
            row(
                f"more PSS after 8 cores read a 1 GiB {kind}",
                format_bytes(added),
                "",
                "",
                "1.25 GiB",
            )
            check = seconds(nb, step_cell("len(big);", cores=8), 9) - idle
            compare(
                f"checking that {kind} for changes; one copy",
                check,
                seconds(nb, f"{copy};", 9),
                "0.5",
            )
            assert total_pss(nb) - before - added < GIB / 10, "it was sent again"


def growth():
    def footprint(nb):
        family = [nb.process, *nb.descendants()]
        return total_pss(nb), sum(p.num_threads() for p in family), sum(p.num_fds() for p in family)

    cell = step_cell("x = xm.all_reduce('sum', torch.ones(9, device=device)).cpu()", "--out x", 8)
    with notebook() as nb:
        nb.run(IMPORTS)
        seconds(nb, cell, 50)
        before = footprint(nb)
        seconds(nb, cell, 200)
        after = footprint(nb)
    memory, threads, files = (b - a for a, b in zip(before, after, strict=True))
    change = f"{memory / MIB:+.1f} MiB of {format_bytes(before[0])}"
    change += f", {threads:+} threads, {files:+} files"
    row("200 cells on 8 cores, after 50 to warm up", change, "", "", "no growth")


def watch():
    with notebook() as nb:
        nb.run(IMPORTS + MODEL)

        def train(line):
            nb.run(line)
            return step_time(nb, step_cell("timed_loop(device, 16, 600)", cores=1))

        compare_in_turns(
            "a tiny step with the watch; without it",
            lambda: train("%hbm_watch"),
            lambda: train("%hbm_watch stop"),
        )
    with notebook() as nb:
        nb.run(IMPORTS)
        nb.step("model = nn.Linear(999, 999).to(device)", cores=8)
        unwatched, _ = busy_minute(nb)
        nb.run("%hbm_watch")
        watched, traffic = busy_minute(nb)
        assert nb.value(f"{SESSION}.monitor.problem") is None
    row(
        "the watch's CPU, 8 cores, all processes",
        f"{watched - unwatched:.1%} of a core",
        "",
        "",
        "5%",
    )
    row("the watch's traffic", f"{traffic / 1000:.0f} kB/s", "", "", "100 kB/s")
    twelve_hours()


def busy_minute(nb):
    """The share of a CPU core, and the bytes a second sent to the browser, while a cell sleeps."""
    family = [nb.process, *nb.descendants()]
    nb.start(step_cell("time.sleep(65)", cores=8))
    cpu, sent, start = -sum(sum(p.cpu_times()[:2]) for p in family), 0, time.monotonic()
    while True:
        message = nb.client.get_iopub_msg(timeout=90)
        sent += len(json.dumps(message["content"])) + sum(map(len, message["buffers"]))
        if message["content"].get("execution_state") == "idle":
            cpu += sum(sum(p.cpu_times()[:2]) for p in family)
            return cpu / (time.monotonic() - start), sent / (time.monotonic() - start)


def twelve_hours():
    tracemalloc.start()
    timeline, sizes = Timeline(), []
    for second in range(12 * 3600):
        used = 9 * GIB if second == 100 else GIB + second
        cores = {rank: DeviceMemory(used, None, None, "rehearsal") for rank in range(8)}
        timeline.add(Sample(second, cores, GIB, 2 * GIB))
        if second in (3600 - 1, 12 * 3600 - 1):
            sizes.append(format_bytes(tracemalloc.get_traced_memory()[1]))
    tracemalloc.stop()
    assert max(sample.cores[0].used for sample in timeline.samples()) == 9 * GIB
    row("the timeline's most, in 12 simulated hours; in the first", *sizes[::-1], "", "bounded")


def sizing():
    demo = json.loads((Path(__file__).parents[1] / "demo_notebooks/quickstart.ipynb").read_text())
    code = ["".join(cell["source"]) for cell in demo["cells"] if cell["cell_type"] == "code"]
    training = next(cell for cell in code if cell.startswith("%%tpu_step"))
    unsized = training.replace("\n", " --ignore would_not_fit\n", 1)
    with notebook() as nb:
        for cell in [*code[: code.index(training)], "%hbm_watch stop", training]:
            nb.run(cell)
        times = (lambda cell=cell: seconds(nb, cell) for cell in (training, unsized))
        compare_in_turns("the quick start's training, sized; not sized", *times, "1.05", rounds=11)


if __name__ == "__main__":
    parts = {
        part.__name__: part
        for part in (
            cells,
            release,
            checkpoints,
            steps,
            hooks,
            logging,
            home,
            first_read,
            variables,
            lists,
            sharing,
            growth,
            watch,
            sizing,
        )
    }
    row("Ours; the peer", "Ours", "Peer", "Ratio", "Target")
    row(*["---"] * 5)
    for name in sys.argv[1:] or parts:
        parts[name]()
