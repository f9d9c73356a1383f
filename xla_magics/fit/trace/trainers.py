"""Lightning's and transformers' trainers are asked to evaluate and stop, as a callback would."""

import functools
from collections.abc import Callable
from typing import Any

from wrapt import register_post_import_hook

from xla_magics.base.frames import frames, package_of
from xla_magics.base.patching import wrap
from xla_magics.fit.trace.progress import LoopActivity, TraceProgress
from xla_magics.integrations.registry import BY_PACKAGE

_TRAINERS = {package for package, name in BY_PACKAGE.items() if name != "accelerate"}


def is_in_trainer() -> bool:
    return any(package_of(frame) in _TRAINERS for frame in frames())


def install(progress: TraceProgress, on_cut: Callable[[], None]) -> None:
    def has_shown_enough(holder: Any) -> bool:
        pace = vars(holder).setdefault("_tpu_fit_pace", LoopActivity(progress))
        if is_enough := bool(pace.has_shown_enough()):
            del holder._tpu_fit_pace
            on_cut()
        return is_enough

    hooks = {"transformers.trainer_callback": _stop_transformers}
    for package in ("lightning.pytorch", "pytorch_lightning"):
        hooks[f"{package}.loops.training_epoch_loop"] = _stop_lightning
    for module, hook in hooks.items():
        register_post_import_hook(functools.partial(hook, has_shown_enough), module)


def _stop_transformers(has_shown_enough: Callable[[Any], bool], module: Any) -> None:
    @wrap(module.DefaultFlowCallback, "on_step_end")
    def end(original: Any, flow: Any, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        original(flow, args, state, control, **kwargs)
        if has_shown_enough(flow):
            control.should_training_stop = True
            control.should_evaluate |= args.eval_strategy == "steps"
        return control


def _stop_lightning(has_shown_enough: Callable[[Any], bool], module: Any) -> None:
    @wrap(module._TrainingEpochLoop, "on_advance_end")
    def end(original: Any, loop: Any, *args: Any, **kwargs: Any) -> None:
        if has_shown_enough(loop):
            loop.trainer.should_stop = True
            loop.trainer.fit_loop.min_epochs = loop.min_steps = 0
        original(loop, *args, **kwargs)
