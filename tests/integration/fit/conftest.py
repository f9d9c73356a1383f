import contextlib

import pytest
from IPython.core.interactiveshell import InteractiveShell
from kernel import IMPORTS

from xla_magics.base.targets import TARGETS
from xla_magics.fit.process_limits import ProcessLimits
from xla_magics.fit.request import Request
from xla_magics.fit.run import open_judge, run


class Asker:
    """A notebook in this process. Only the traces and the compiles have processes of their own."""

    def __init__(self):
        self.shell = InteractiveShell()
        self.run(IMPORTS)

    def run(self, code):
        self.shell.run_cell(code, store_history=True).raise_error()

    @contextlib.contextmanager
    def tracing(self, cell, limits=None, target="v5e-8", **options):
        """A judge that has traced the cell."""
        request = Request(cell, TARGETS[target], **options)
        with open_judge(self.shell, request, limits or ProcessLimits()) as judge:
            judge.start()
            yield judge

    def trace(self, cell, limits=None, **options):
        with self.tracing(cell, limits, **options) as judge:
            return judge.written

    def fit(self, cell, limits=None, target="v5e-8", **options):
        request = Request(cell, TARGETS[target], **{"compiles": False, **options})
        return run(self.shell, request, limits or ProcessLimits(), lambda _: None)


@pytest.fixture
def ask(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Asker()
