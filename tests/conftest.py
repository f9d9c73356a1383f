import importlib.util
import os
import re

import pytest
from kernel import Kernel

# Without these, torch_xla and libtpu ask a cloud metadata service what they run on.
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["PJRT_DEVICE"] = "CPU"
os.environ["TORCH_WARM_POOL"] = "0"  # so that a kernel's only children are ours
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

# These fill both cores or depend on timing, so no two of them run side by side.
DEMANDING = re.compile(r"/end_to_end/|/integration/watch/|/test_(faults|long_runs|stopping)\.py")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker runs a group. A file's tests belong together, since they share a kernel."""
    for item in items:
        group = "demanding" if DEMANDING.search(item.nodeid) else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))


def pytest_runtest_setup(item):
    # Not the product's own search: a fault in that must fail these tests, and not skip them.
    is_there = importlib.util.find_spec("libtpu") or os.environ.get("TPU_LIBRARY_PATH")
    if item.get_closest_marker("libtpu") and not is_there:
        pytest.skip("needs the TPU compiler, libtpu, which is not installed")


@pytest.fixture(scope="session", autouse=True)
def empty_compiler_cache(tmp_path_factory):
    os.environ["XLA_MAGICS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module")
def module_kernel(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("notebook")) as kernel:
        yield kernel


@pytest.fixture
def nb(module_kernel):
    """A notebook with the usual imports, empty cores and no other names."""
    module_kernel.clear()
    return module_kernel


@pytest.fixture
def new_kernel(tmp_path):
    """A kernel of its own, with only the extension loaded."""
    with Kernel(tmp_path) as kernel:
        yield kernel
