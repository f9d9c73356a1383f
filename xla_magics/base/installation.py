"""Which versions are installed, and whether they can work together."""

import functools
import importlib.metadata
import importlib.util
import re
import sys

from xla_magics.errors import XlaMagicsError

__version__ = "0.1.0"
_NEWEST_TESTED = (2, 9)


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def is_tested() -> bool:
    return _minor(installed_version("torch_xla") or "") <= _NEWEST_TESTED


def check_installation() -> None:
    if importlib.util.find_spec("torch_tpu") and not importlib.util.find_spec("torch_xla"):
        raise XlaMagicsError(
            "This machine has torch-tpu, the successor of torch_xla, and xla_magics runs only on "
            "torch_xla. The two need different versions of torch, so run this, then restart the "
            "kernel:\n%pip uninstall -y torch-tpu\n"
            "%pip install torch=={0}.{1}.0 'torch_xla[tpu]=={0}.{1}.0'".format(*_NEWEST_TESTED)
        )
    for package in ("torch", "torch_xla"):
        if importlib.util.find_spec(package) is None:
            raise XlaMagicsError(
                f"{package} is not installed. On Kaggle, choose a TPU under Settings > "
                'Accelerator. Elsewhere, install xla_magics with its extra: pip install ".[xla]"'
            )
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


def _minor(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
