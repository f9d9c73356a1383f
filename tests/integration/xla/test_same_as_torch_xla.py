"""The same generated calls go to a rehearsal's collectives and torch_xla's own, on one device."""

import ast
import os
import random
import subprocess
import sys

from kernel import Kernel

SEED, CALLS = 0, 200
# On one device torch_xla takes these without a word, and gives a result that nobody asked for.
WRONG_THERE = ("would cut `scale=", "needs an `output` of", "_count=1`", "[[0, 1]].", "`pairs`")
NOT_ON_THE_CPU = "ValueError: Unsupported reduction computation"  # bitwise, on integers

EVALUATE = """
def evaluate(call):
    def tensor(shape, dtype):
        values = torch.arange(torch.Size(shape).numel()).reshape(shape) * 3 % 7
        return values.to(getattr(torch, dtype)).to(torch_xla.device())

    def describe(result):
        if torch.is_tensor(result):
            return str(result.dtype), [*result.shape], result.cpu().tolist()
        return [*map(describe, result)]

    try:
        result = eval(call, {"xm": xm, "tensor": tensor})
        torch_xla.sync()
        return describe(result)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
"""

# A call can abort the process or leave it unusable, so a new fork takes over after each error.
OWN = f"""
import os, sys, torch, torch_xla, torch_xla.core.xla_model as xm
{EVALUATE}
calls, results = eval(sys.stdin.read()), []
while len(results) < len(calls):
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        for call in calls[len(results):]:
            os.write(writing, f"{{(result := evaluate(call))!r}}\\n".encode())
            if isinstance(result, str):
                break
        os._exit(0)
    os.close(writing)
    with open(reading) as lines:
        results += map(eval, lines)
    if os.waitpid(pid, 0)[1]:
        results.append("a crash")
print(results)
"""

# One core would use torch_xla's own collectives.
REHEARSED = f"""
import torch, torch_xla, torch_xla.core.xla_model as xm
from xla_magics.cluster.worker.current import current_core, nearest_core
from xla_magics.xla import collectives
from xla_magics.xla.rehearsal.gloo_transport import GlooTransport
from xla_magics.xla.rehearsal.operations import Operations
Operations(0, 1, GlooTransport(0, torch.distributed.HashStore(), nearest_core)).install(xm)
collectives.install(current_core, nearest_core)
{EVALUATE}
results = [*map(evaluate, calls)]
"""


def generate(rng):
    def choose(usual, odd=()):
        return rng.choice(odd if odd and rng.random() < 0.07 else usual)

    def tensor():
        shape = choose([[2], [2, 3], [1, 2, 2]], [[], [0], [0, 2]])
        return f"tensor({shape}, {choose(['float32', 'int32', 'int64'], ['bool', 'uint8'])!r})"

    one = tensor()
    several = f"[{tensor()}, {tensor()}]"
    value = choose([one, one, several, f"[{one}]"], ["[]", f"({one},)"])
    kind = repr(choose(["sum", "sum", "min", "max", "mul"], ["and", "or", "avg"]))
    scale = choose([1.0, 1.0, 2.0, -3.0], [0.5, 0.1])
    groups = choose(["None", "[[0]]", "[(0,)]", "[]"], ["((0,),)", "[0]", "[[0, 1]]", "[[0], [0]]"])
    dims = [choose([0, 0, 0, 1], [-1, -2, 3]) for _ in range(2)]
    count, pin = choose([1], [2]), choose([True, False])
    output = choose(["None", "None", value], [tensor()])
    return "xm." + choose(
        [
            f"all_reduce({kind}, {value}, {scale}, {groups}, {pin})",
            f"all_gather({value}, {dims[0]}, {groups}, {output}, {pin})",
            f"reduce_scatter({kind}, {value}, {scale}, {dims[0]}, {count}, {groups}, "
            f"{output}, {pin})",
            f"all_to_all({one}, {dims[0]}, {dims[1]}, {count}, {groups}, {pin})",
            f"collective_permute({one}, {choose([[[0, 0]], []], [[[0, 0], [0, 0]], [[0, 1]]])})",
        ]
    )


def test_results_and_errors_agree(tmp_path):
    rng = random.Random(SEED)
    calls = [*dict.fromkeys(generate(rng) for _ in range(CALLS))]
    with Kernel(tmp_path, XLA_ALWAYS_ALLREDUCE="1") as kernel:
        kernel.run(f"calls = {calls!r}")
        kernel.step(REHEARSED, "--out results", cores=1)
        rehearsed = kernel.value("results[0]")
    own = subprocess.run(
        [sys.executable, "-c", OWN],
        input=repr(calls),
        env={**os.environ, "PJRT_DEVICE": "CPU", "XLA_ALWAYS_ALLREDUCE": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    answers = zip(calls, rehearsed, ast.literal_eval(own.stdout), strict=True)
    differences, refused = [], 0
    for call, ours, theirs in answers:
        if isinstance(ours, str):
            refused += 1
            is_justified = isinstance(theirs, str) or any(each in ours for each in WRONG_THERE)
            if not (is_justified and ours.startswith("XlaMagicsError")):
                differences.append((call, ours, theirs))
        elif ours != theirs and not str(theirs).startswith(NOT_ON_THE_CPU):
            differences.append((call, ours, theirs))
    assert not differences, "\n".join(str(each)[:420] for each in differences)
    assert 0.2 < refused / len(calls) < 0.6
