"""Which versions are installed, and whether they can work together."""

import functools
import importlib.metadata
import importlib.util
import os
import re
import sys
from pathlib import Path

from xla_magics.errors import XlaMagicsError

__version__ = "0.3.0.dev0"  # the build reads the package's version from this line
_NEWEST_TESTED = (2, 9)  # the major and minor version of torch_xla
COLAB_RUNTIME = "and the runtime version 2026.07 under Runtime > Change runtime type"


def installed_version(package: str) -> str | None:
    """Return a package's version without importing it, or None if it is not installed."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def is_tested() -> bool:
    """Whether the installed torch_xla, if any, is no newer than those that we test with."""
    return _major_and_minor(installed_version("torch_xla") or "") <= _NEWEST_TESTED


def has_libtpu() -> bool:
    """Whether libtpu, the TPU's runtime, is installed or is named by `TPU_LIBRARY_PATH`."""
    return bool(os.environ.get("TPU_LIBRARY_PATH") or packaged_libtpu())


def packaged_libtpu() -> str | None:
    """Return the path of the installed libtpu that torch_xla would load, if there is one.

    torch_xla prefers its own copy to that of the `libtpu` package. We import neither package,
    because both imports have side effects.
    """
    bundled = _path_in_package("torch_xla", "lib/libtpu.so")
    if bundled and os.path.isfile(bundled):
        return bundled
    return _path_in_package("libtpu", "libtpu.so")


def how_to_attach_a_tpu() -> str | None:
    """Return a sentence on how to attach a TPU on Kaggle or Colab, or None anywhere else.

    Kaggle is checked first: its images are built on Colab's, and have Colab's variable too.
    """
    if "KAGGLE_KERNEL_RUN_TYPE" in os.environ:
        return "To attach one, choose a TPU under Settings > Accelerator."
    if "COLAB_RELEASE_TAG" in os.environ:
        return f"To attach one, choose a TPU {COLAB_RUNTIME}."
    return None


def unsupported_image() -> str | None:
    """Return a message if this machine has torch-tpu in place of torch_xla, and else None.

    Colab's default image does. The message does not advise installing torch_xla there, because that
    brings an older torch and breaks torchvision.
    """
    if not importlib.util.find_spec("torch_tpu") or importlib.util.find_spec("torch_xla"):
        return None
    return (
        "This machine has torch-tpu and no torch_xla, and xla_magics trains only on torch_xla. On "
        f"Colab, choose a TPU {COLAB_RUNTIME}. Elsewhere, use an environment with torch_xla 2.8 or "
        "2.9. %%tpu_explain and the host's part of %hbm_watch work here."
    )


def check_installation() -> None:
    """Raise unless torch and torch_xla are installed in versions that match.

    A torch_xla that is newer than the tested ones only gets a warning, once.
    """
    if problem := unsupported_image():
        raise XlaMagicsError(problem)
    for package in ("torch", "torch_xla"):
        if importlib.util.find_spec(package) is None:
            fix = 'Install xla_magics with its extra: pip install ".[xla]"'
            if how := how_to_attach_a_tpu():
                fix = f"It comes with a TPU. {how}"
            raise XlaMagicsError(f"{package} is not installed. {fix}")
    torch = installed_version("torch")
    torch_xla = installed_version("torch_xla")
    if torch and torch_xla and _major_and_minor(torch) != _major_and_minor(torch_xla):
        raise XlaMagicsError(
            f"torch {torch} does not match torch_xla {torch_xla}: their minor versions must be "
            'the same. Run: pip install "torch=={}.{}.*"'.format(*_major_and_minor(torch_xla))
        )
    if not is_tested():
        _warn_once(
            f"torch_xla {torch_xla} is newer than any that xla_magics was tested with "
            "(up to {}.{}). Run %tpu_doctor before a long run.".format(*_NEWEST_TESTED)
        )


@functools.cache
def _warn_once(text: str) -> None:
    print(text, file=sys.stderr)


def _path_in_package(package: str, name: str) -> str | None:
    """Return the path that a file would have inside a package, or None if that is not installed."""
    spec = importlib.util.find_spec(package)
    return str(Path(spec.origin).parent / name) if spec and spec.origin else None


def _major_and_minor(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])
