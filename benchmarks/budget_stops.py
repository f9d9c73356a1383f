"""How long after its budget a cell ends, over many stops in a row at random moments.

usage: python benchmarks/budget_stops.py [STOPS]
"""

import random
import statistics
import sys

from harness import IMPORTS, notebook, row, seconds, step_cell

CELL = """
model = nn.Sequential(nn.Linear(1, 300), nn.ReLU(), nn.Linear(300, 300), nn.Linear(300, 1))
optimizer = torch.optim.Adam(model.to(device).parameters())
data = torch.rand({batches} * 4 * world_size, 1)
loader = DataLoader(data, 4, sampler=DistributedSampler(data, world_size, rank))
for epoch in range({epochs}):
    for x in pl.MpDeviceLoader(loader, device):
        optimizer.zero_grad()
        F.mse_loss(model(x), 3 * x).backward()
        xm.optimizer_step(optimizer)
"""
BATCHES_IN_AN_EPOCH = (2, 1000)


def measure(kernel, batches, stops):
    """Returns how many seconds late each stop was, and the step time that each reported."""
    moments, delays, step_times = random.Random(0), [], []
    cell = CELL.format(batches=batches, epochs=10**9)
    for _ in range(stops):
        budget = round(moments.uniform(0.6, 1.2), 3)
        delays.append(seconds(kernel, step_cell(cell, f"--budget {budget}s")) - budget)
        step_times.append(kernel.value("xla_magics.last_run().seconds_per_step"))
    return delays, [each * 1000 for each in step_times if each]


def main(stops=100):
    row("Batches in an epoch", "Stops", "Median delay", "Worst delay", "Step time: median, worst")
    row(*["---"] * 5)
    with notebook() as kernel:
        kernel.run(IMPORTS)
        kernel.step(CELL.format(batches=4, epochs=2))  # starts the cores, and compiles
        for batches in BATCHES_IN_AN_EPOCH:
            delays, step_times = measure(kernel, batches, stops)
            row(
                f"{batches:,}",
                stops,
                f"{statistics.median(delays):.2f} s",
                f"{max(delays):.2f} s",
                f"{statistics.median(step_times):.0f} ms, {max(step_times):.0f} ms",
            )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
