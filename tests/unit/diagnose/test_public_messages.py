"""Real messages from public reports, which are kept outside the repository."""

import json
from pathlib import Path

import pytest

from xla_magics.advice.explain import explain

SHARED = Path(__file__).parents[4] / "shared"
if not (SHARED / "oom").is_dir():
    pytest.skip("the collection of public messages is not here", allow_module_level=True)

EXPECTED = {
    f"{listing.parent.name}/{name}": values
    for listing in SHARED.glob("*/expected.json")
    if listing.parent.name in ("oom", "errors")
    for name, values in json.loads(listing.read_text()).items()
}
FIELDS = (
    "kind",
    "ambiguous",
    "used_bytes",
    "capacity_bytes",
    "exceeded_bytes",
    "requested_bytes",
    "free_bytes",
)


@pytest.mark.parametrize("name", EXPECTED)
def test_figures(name):
    expected = EXPECTED[name]
    found = explain((SHARED / name).read_bytes()).to_dict()
    assert {field: found[field] for field in FIELDS} == {field: expected[field] for field in FIELDS}
    if expected["first_allocation_shape"]:
        assert found["allocations"][0]["shape"] == expected["first_allocation_shape"]
