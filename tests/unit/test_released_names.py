"""The names that the user docs show stay where they are. No other import path is released."""

import pytest

import xla_magics

DOCUMENTED = (
    "Checkpoint Diagnosis XlaMagicsError explain gather last_run log shard time_is_up timeline"
)
FOR_IPYTHON = "load_ipython_extension unload_ipython_extension"


@pytest.mark.parametrize("name", [*DOCUMENTED.split(), *FOR_IPYTHON.split()])
def test_a_released_name_is_there(name):
    assert callable(getattr(xla_magics, name))


def test_only_documented_names_are_exported():
    assert sorted(xla_magics.__all__) == DOCUMENTED.split()
