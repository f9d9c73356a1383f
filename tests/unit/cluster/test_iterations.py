"""A stop comes between two iterations, reaches the handlers around the loop, and ends it."""

import contextlib
import sys
import textwrap

import pytest

from xla_magics.cluster.worker.iterations import LoopWatch


def swallowing(body):
    return f"while True:\n    try:\n{textwrap.indent(body, ' ' * 8)}\n    except:\n        continue"


LOOPS = [
    "while True: step(); end()",
    "for _ in range(9): step(); end()",
    "[(step(), end()) for _ in range(9)]",
    "while step: step(); end()",
    "for _ in range(9):\n    while True: step(); end()",
    "while True:\n    step()\n    end()",
    "while step:\n    step()\n    end()",
    "for _ in range(9):\n    step()\n    for _ in range(2):\n        pass\n    end()",
    "for _ in range(9):\n    with block():\n        step()\n    end()\n    continue",
    "while True:\n    try:\n        step()\n        end()\n    except OSError:\n        pass",
    swallowing(swallowing(swallowing("step()\nend()"))),
    "while True:\n    try: step(); end()\n    except: pass",
    swallowing("step()\nend()"),
    "while True:\n    try: [(step(), end()) for _ in range(9)]\n    except: pass",
]


@pytest.mark.parametrize("is_in_a_function", [False, True])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_is_stopped_after_the_iteration(loop, is_in_a_function):
    done = []

    def stop():
        raise KeyboardInterrupt

    def step():
        done.append("step")
        stack = [sys._getframe(1)]
        if stack[0].f_code.co_name == "<listcomp>":  # before Python 3.12
            stack.append(stack[0].f_back)
        watch.watch(stack)

    watch = LoopWatch(stop)
    code = (
        f"try:\n{textwrap.indent(loop, '    ')}\nexcept KeyboardInterrupt:\n    done += ['saved']"
    )
    if is_in_a_function:
        code = f"def train(done):\n{textwrap.indent(code, '    ')}\ntrain(done)"
    names = {"step": step, "end": lambda: done.append("end"), "block": contextlib.nullcontext}
    with contextlib.closing(watch):
        exec(code, {**names, "done": done})
    assert done == ["step", "end", "saved"]


def run_until_the_third_turn(code, **names):
    """Returns what was done. Only the first step starts the watch."""
    done, turns = [], []

    def on_turn():
        turns.append(done[-1])
        if len(set(turns)) > 1 or done.count("step") == 3:
            raise KeyboardInterrupt

    def step():
        if "step" not in done:
            watch.watch([sys._getframe(1)])
        done.append("step")

    watch = LoopWatch(on_turn)
    with contextlib.closing(watch), pytest.raises(KeyboardInterrupt):
        exec(code, {"step": step, "note": done.append, **names})
    return done


@pytest.mark.parametrize(
    "loop",
    [
        "while True: note('begin'); step(); note('end')",
        "for _ in range(9): note('begin'); step(); note('end')",
        "while True:\n    note('begin')\n    step()\n    note('end')",
        "while True:\n    for _ in range(1):\n        note('begin')\n    step()\n    note('end')",
    ],
)
@pytest.mark.parametrize("is_in_a_function", [False, True])
def test_nothing_before_the_step_passes_for_a_turn(loop, is_in_a_function):
    code = f"def train():\n{textwrap.indent(loop, '    ')}\ntrain()" if is_in_a_function else loop
    assert run_until_the_third_turn(code) == ["begin", "step", "end"] * 3


def test_the_generators_of_a_stopped_loop_clean_up_undisturbed():
    closed = []

    def stop():
        raise KeyboardInterrupt

    def bar(name):
        try:
            while True:
                watch.watch([sys._getframe(), sys._getframe(1)])
                yield
        except GeneratorExit:
            closed.append(name)

    def train():
        for _ in bar("epochs"):
            for _ in bar("batches"):
                pass

    watch = LoopWatch(stop)
    with contextlib.closing(watch), pytest.raises(KeyboardInterrupt):
        train()
    assert closed == ["batches", "epochs"]
