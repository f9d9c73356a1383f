import os

import pytest
from kernel import Kernel

# Without these, torch_xla and libtpu ask a cloud metadata service what they run on.
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["PJRT_DEVICE"] = "CPU"
os.environ["TORCH_WARM_POOL"] = "0"  # so that a kernel's only children are ours
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"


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
