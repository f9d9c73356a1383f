"""The training frameworks whose terms we speak."""

from typing import Literal, NamedTuple

Framework = Literal["torch_xla", "lightning", "transformers", "accelerate"]


class FrameworkTerms(NamedTuple):
    packages: tuple[str, ...]
    driver: str  # the class that runs the loop
    accumulation: str  # the setting, and the class that takes it
    settings: str


_STEPS = "gradient_accumulation_steps"
FRAMEWORKS: dict[Framework, FrameworkTerms] = {
    "lightning": FrameworkTerms(
        ("lightning", "pytorch_lightning"), "Trainer", "accumulate_grad_batches", "Trainer"
    ),
    "transformers": FrameworkTerms(("transformers",), "Trainer", _STEPS, "TrainingArguments"),
    "accelerate": FrameworkTerms(("accelerate",), "Accelerator", _STEPS, "Accelerator"),
}
BY_PACKAGE = {package: name for name, terms in FRAMEWORKS.items() for package in terms.packages}
