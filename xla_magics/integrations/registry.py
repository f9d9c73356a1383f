"""The list of all integrations. The rest of the product reaches a library only through it."""

from collections.abc import Iterable
from typing import Any

from xla_magics.base.type_checks import is_a
from xla_magics.integrations.accelerate import Accelerate
from xla_magics.integrations.albumentations import Albumentations
from xla_magics.integrations.huggingface_hub import HuggingFaceHub
from xla_magics.integrations.interface import (
    AugmentationLibrary,
    Integration,
    TableLibrary,
    TrainingFramework,
)
from xla_magics.integrations.lightning import Lightning
from xla_magics.integrations.pandas import Pandas
from xla_magics.integrations.safetensors import Safetensors
from xla_magics.integrations.scikit_learn import ScikitLearn
from xla_magics.integrations.timm import Timm
from xla_magics.integrations.torchvision import Torchvision
from xla_magics.integrations.tqdm import Tqdm
from xla_magics.integrations.transformers import Transformers

# A framework comes before those that it builds on, since the first match in a traceback wins.
INTEGRATIONS: tuple[Integration, ...] = (
    Lightning(),
    Transformers(),
    Accelerate(),
    Albumentations(),
    HuggingFaceHub(),
    Pandas(),
    Safetensors(),
    ScikitLearn(),
    Timm(),
    Torchvision(),
    Tqdm(),
)

FRAMEWORKS: dict[str, TrainingFramework] = {
    each.name: each for each in INTEGRATIONS if isinstance(each, TrainingFramework)
}
TABLE_LIBRARIES = tuple(each for each in INTEGRATIONS if isinstance(each, TableLibrary))
AUGMENTATION_LIBRARIES = tuple(
    each for each in INTEGRATIONS if isinstance(each, AugmentationLibrary)
)
_BY_PACKAGE = {package: each for each in INTEGRATIONS for package in each.packages}
_MODEL_BASES = tuple((each, each.model_base) for each in INTEGRATIONS if each.model_base)


def integration_of(package: str) -> Integration | None:
    """The integration for a top-level package, if there is one."""
    return _BY_PACKAGE.get(package)


def frameworks_among(packages: Iterable[str]) -> list[TrainingFramework]:
    """The training frameworks that these packages belong to, in the same order."""
    libraries = (_BY_PACKAGE.get(package) for package in packages)
    return [each for each in libraries if isinstance(each, TrainingFramework)]


def library_of_model(value: Any) -> Integration | None:
    """The library that must be told of this model's class, if there is one."""
    for library, base in _MODEL_BASES:
        if is_a(value, *base):
            return library
    return None


def library_of_table(value: Any) -> TableLibrary | None:
    """The library that this table belongs to, or None for a value that is no table."""
    for library in TABLE_LIBRARIES:
        if is_a(value, *library.table_base):
            return library
    return None


def is_table(value: Any) -> bool:
    """Whether a value is a data frame, or a column of one."""
    return library_of_table(value) is not None


def library_of_pipeline(kind: type) -> AugmentationLibrary | None:
    """The library whose augmentation pipeline this class is, if it is one."""
    for base in kind.__mro__:
        library = _BY_PACKAGE.get(base.__module__.partition(".")[0])
        if isinstance(library, AugmentationLibrary) and library.is_pipeline_class(kind):
            return library
    return None
