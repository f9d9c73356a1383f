"""A real Jupyter kernel, driven as a notebook would drive it."""

import ast
import os
import pickle
import re
import sys
import textwrap
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from jupyter_client import KernelManager

IMPORTS = """
import os, random, sys, time
import numpy as np
import torch, torch_xla, xla_magics
import torch.nn.functional as F
import torch_xla.core.xla_model as xm
import torch_xla.distributed.parallel_loader as pl
import torch_xla.runtime as xr
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset
"""
SESSION = "get_ipython().meta.xla_magics.session"
NO_COMPILER = str(Path(__file__).with_name("no_compiler.txt"))
# What `%tpu_fit` does with its line and its cell, up to the first sizing.
TRACE = """
from xla_magics.fit.process_limits import ProcessLimits
from xla_magics.fit.run import open_judge
from xla_magics.notebook.magics.arguments import parse_line
magics = shell.magics_manager.registry["FitMagics"]
request = magics._request(parse_line(magics.tpu_fit, line), cell)
with open_judge(shell, request, ProcessLimits(), magics._session.on_cores()) as judge:
    judge.start()
    judge.check_variables_matter()
print(__import__("pickle").dumps(judge.written).hex())
"""


@dataclass
class Output:
    messages: list = field(default_factory=list)
    stdout: str = ""
    stderr: str = ""
    error: str | None = None
    displays: list = field(default_factory=list)
    _places: dict = field(default_factory=dict)

    @property
    def text(self):
        shown = (data.get("text/plain", "") for data in self.displays)
        return "\n".join([self.stdout, self.stderr, *shown, self.error or ""])

    @property
    def html(self):
        return "".join(data.get("text/html", "") for data in self.displays)

    def add(self, message):
        kind, content = message["msg_type"], message["content"]
        self.messages.append(message)
        if kind == "stream":
            setattr(self, content["name"], getattr(self, content["name"]) + content["text"])
        elif kind in ("display_data", "execute_result"):
            self._places[content.get("transient", {}).get("display_id")] = len(self.displays)
            self.displays.append(content["data"])
        elif kind == "update_display_data" and content["transient"]["display_id"] in self._places:
            self.displays[self._places[content["transient"]["display_id"]]] = content["data"]
        elif kind == "error":
            self.error = re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(content["traceback"]))


class Kernel:
    def __init__(self, folder, **environment):
        self.folder = folder
        self.manager = KernelManager(transport="ipc", ip=str(folder / "k"))
        self.manager.kernel_spec.argv[0] = sys.executable
        self.manager.start_kernel(cwd=str(folder), env={**os.environ, **environment})
        self.process = psutil.Process(self.manager.provisioner.pid)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(120)
        self.run("%load_ext xla_magics")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        started = self.descendants() if self.process.is_running() else []
        self.client.stop_channels()
        self.manager.shutdown_kernel()
        assert not survivors(started, 10)

    def start(self, code):
        self._id = self.client.execute(textwrap.dedent(code).strip("\n"), stop_on_error=False)
        self._output = Output()

    def read(self, until=None, timeout=300):
        """Until the cell ends, or has printed `until`."""
        deadline = time.monotonic() + timeout
        while until is None or until not in self._output.text:
            message = self.client.get_iopub_msg(timeout=max(0, deadline - time.monotonic()))
            if message["parent_header"].get("msg_id") != self._id:
                continue
            self._output.add(message)
            if message["content"].get("execution_state") == "idle":
                assert until is None, self._output.text
                reply = self._reply()
                if reply["status"] == "error" and self._output.error is None:
                    self._output.error = f"{reply['ename']}: {reply['evalue']}"
                break
        return self._output

    def _reply(self):
        while True:  # a kernel that was slow to start answers several requests for its info
            reply = self.client.get_shell_msg(timeout=30)
            if reply["parent_header"]["msg_id"] == self._id:
                return reply["content"]

    def run(self, code):
        self.start(code)
        output = self.read()
        assert output.error is None, output.text
        return output

    def fail(self, code):
        self.start(code)
        output = self.read()
        assert output.error is not None, output.text
        return output

    def value(self, expression):
        return ast.literal_eval(self.run(f"print(repr(({expression})))").stdout)

    def step(self, code, flags="", cores=2):
        return self.run(step_cell(code, flags, cores))

    def failing_step(self, code, flags="", cores=2):
        return self.fail(step_cell(code, flags, cores))

    def fit(self, code, flags=""):
        return self.run(fit_cell(code, flags))

    def trace(self, code=None, flags=""):
        """The capture that `%%tpu_fit` would size, or with no code, `%tpu_fit`."""
        cell = code and textwrap.dedent(code).strip("\n") + "\n"
        shown = self.run(f"exec({TRACE!r}, dict(shell=get_ipython(), {cell=}, line={flags!r}))")
        return pickle.loads(bytes.fromhex(shown.stdout))

    def on_cores(self, expression, flags="", cores=2):
        self.step(f"answer = {expression}", f"--out answer {flags}", cores)
        return self.value("answer")

    def clear(self):
        self.run(
            f"{SESSION}.library_statements.__init__(globals()); {SESSION}.shared_state.setup = None"
        )
        self.run(f"{SESSION}.pool.stop_cores()\n%reset -f")
        self.run(f"{SESSION}.shared_state.__init__(globals())")
        self.run(IMPORTS)

    def core_pids(self):
        return self.value(f"{SESSION}.pool.pids()")

    def descendants(self):
        return self.process.children(recursive=True)

    def interrupt(self):
        self.manager.interrupt_kernel()


def step_cell(code, flags="", cores=2):
    return f"%%tpu_step --cores {cores} {flags}\n" + textwrap.dedent(code).strip("\n")


def fit_cell(code, flags=""):
    return f"%%tpu_fit --out fit {flags}\n" + textwrap.dedent(code).strip("\n")


def most_held(capture, part):
    """Bytes of one of the `Holdings`, in the graph that has most of it."""
    return max(getattr(graph.holdings, part) for graph in capture.graphs)


def survivors(processes, seconds):
    deadline = time.monotonic() + seconds
    while (alive := list(filter(_is_alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return alive


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
