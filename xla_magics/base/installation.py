"""Which versions are installed, and whether they can work together."""

import functools
import importlib.metadata
import importlib.util
import os
import re
import sys
from pathlib import Path

from xla_magics.errors import XlaMagicsError

__version__ = "0.1.0"
_NEWEST_TESTED = (2, 9)
COLAB_RUNTIME = "and the runtime version 2026.07 under Runtime > Change runtime type"


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def is_tested() -> bool:
    return _minor(installed_version("torch_xla") or "") <= _NEWEST_TESTED


def has_libtpu() -> bool:
    return bool(os.environ.get("TPU_LIBRARY_PATH") or packaged_libtpu())


def packaged_libtpu() -> str | None:
    """In torch_xla's order: its own copy, then the package's. Importing either has effects."""
    bundled, own = _file_of("torch_xla", "lib/libtpu.so"), _file_of("libtpu", "libtpu.so")
    return bundled if bundled and os.path.isfile(bundled) else own


def how_to_attach_a_tpu() -> str | None:
    """On the two services. Kaggle's images are built on Colab's, and have its variable too."""
    if "KAGGLE_KERNEL_RUN_TYPE" in os.environ:
        return "To attach one, choose a TPU under Settings > Accelerator."
    if "COLAB_RELEASE_TAG" in os.environ:
        return f"To attach one, choose a TPU {COLAB_RUNTIME}."
    return None


def unsupported_image() -> str | None:
    """Colab's default. Installing torch_xla there takes an older torch, and breaks torchvision."""
    if not importlib.util.find_spec("torch_tpu") or importlib.util.find_spec("torch_xla"):
        return None
    return (
        "This machine has torch-tpu and no torch_xla, and xla_magics trains only on torch_xla. On "
        f"Colab, choose a TPU {COLAB_RUNTIME}. Elsewhere, use an environment with torch_xla 2.8 or "
        "2.9. %%tpu_explain and the host's part of %hbm_watch work here."
    )


def check_installation() -> None:
    if problem := unsupported_image():
        raise XlaMagicsError(problem)
    for package in ("torch", "torch_xla"):
        if importlib.util.find_spec(package) is None:
            fix = 'Install xla_magics with its extra: pip install ".[xla]"'
            if how := how_to_attach_a_tpu():
                fix = f"It comes with a TPU. {how}"
            raise XlaMagicsError(f"{package} is not installed. {fix}")
    torch, torch_xla = installed_version("torch"), installed_version("torch_xla")
    if torch and torch_xla and _minor(torch) != _minor(torch_xla):
        raise XlaMagicsError(
            f"torch {torch} does not match torch_xla {torch_xla}: their minor versions must be "
            'the same. Run: pip install "torch=={}.{}.*"'.format(*_minor(torch_xla))
        )
    if not is_tested():
        _warn_once(
            f"torch_xla {torch_xla} is newer than any that xla_magics was tested with "
            "(up to {}.{}). Run %tpu_doctor before a long run.".format(*_NEWEST_TESTED)
        )


@functools.cache
def _warn_once(text: str) -> None:
    print(text, file=sys.stderr)


def _file_of(package: str, name: str) -> str | None:
    spec = importlib.util.find_spec(package)
    return str(Path(spec.origin).parent / name) if spec and spec.origin else None


def _minor(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
