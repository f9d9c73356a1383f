"""What a release let users import stays where it was."""

import importlib

import pytest

RELEASED = {
    "xla_magics": "Diagnosis XlaMagicsError explain gather last_run timeline __version__ "
    "load_ipython_extension unload_ipython_extension",
    "xla_magics.errors": "XlaMagicsError",
    "xla_magics.results": "RunResult StepError",
    "xla_magics.gathering": "gather",
    "xla_magics.diagnose": "MAX_BYTES Advice Allocation CompiledCandidate Diagnosis RunFacts "
    "UnreadableInput explain revise",
    "xla_magics.watch.timeline": "Sample",
    "xla_magics.watch.findings": "Finding",
    "xla_magics.fit.result": "Candidate FitResult Recommendation Split",
}


@pytest.mark.parametrize("module", RELEASED)
def test_released_names(module):
    assert set(RELEASED[module].split()) <= set(vars(importlib.import_module(module)))
