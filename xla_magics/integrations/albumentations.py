"""albumentations: each pipeline draws from generators of its own."""

from typing import Any

from xla_magics.integrations.interface import AugmentationLibrary


class Albumentations(AugmentationLibrary):
    """Lets each core seed its copy of a pipeline, or all would make the same draws."""

    packages = ("albumentations",)

    def is_pipeline_class(self, kind: type) -> bool:
        return hasattr(kind, "set_random_state")

    def seed(self, pipeline: Any, numpy_generator: Any, python_generator: Any) -> None:
        pipeline.set_random_state(numpy_generator, python_generator)
