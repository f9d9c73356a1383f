"""The cures for the errors in diagnose/setup_errors.py, which are not a lack of memory."""

from xla_magics.advice import snippets
from xla_magics.base.installation import COLAB_RUNTIME
from xla_magics.diagnose.case import Case
from xla_magics.diagnose.model import Advice

_USE_THE_MAGIC = Advice("tpu_step", "Or run the cell with `%%tpu_step`, which takes care of this.")
_RESTART = Advice(
    "restart",
    "Restart the kernel, and stop any other notebook or script that uses the TPU.",
    "`fuser /dev/vfio/* /dev/accel*` lists the processes that hold it.",
)
_MATCHING_LIBTPU = Advice(
    "versions", 'Run `pip install "torch_xla[tpu]==<your version>"`, and restart.'
)
_CHOOSE_A_TPU = Advice(
    "accelerator",
    "Choose a TPU, and start the session again. On Kaggle: Settings, Accelerator. On Colab: "
    "Runtime, Change runtime type.",
    "`%tpu_doctor` shows which chips this machine has.",
)

# It has the keys of SETUP_ERRORS.
SETUP_CURES: dict[str, tuple[Advice, ...]] = {
    "busy": (_RESTART,),
    "no_tpu": (_CHOOSE_A_TPU, _MATCHING_LIBTPU),
    "old_runtime": (
        Advice(
            "old_setup",
            "Delete the cell that runs `env-setup.py`, installs `cloud-tpu-client` or an old "
            "wheel, or reads the TPU's address. Then start a new session, with a TPU.",
            'The installed torch_xla needs no set-up. In TensorFlow, pass `tpu="local"`.',
        ),
        _CHOOSE_A_TPU,
    ),
    "not_installed": (
        Advice(
            "accelerator",
            "Start the session again with a TPU. On Kaggle: Settings, Accelerator. On Colab, "
            f"choose a TPU {COLAB_RUNTIME}.",
        ),
        Advice(
            "install",
            'Or install it, on Linux, and restart: `pip install "torch_xla[tpu]==2.8.0" '
            "torch==2.8.0 torchvision==0.23.0`.",
            "Leave out `[tpu]` where there is no TPU.",
        ),
    ),
    "libpython": (
        Advice(
            "library_path",
            "Add the folder that this prints to `LD_LIBRARY_PATH`, before Python starts.",
            "If libpython is not there, install it: `apt install libpython3-dev`.",
            snippets.SHOW_LIBRARY_FOLDER,
        ),
    ),
    "versions": (
        Advice(
            "versions",
            "Install the torch that matches (torch 2.8 for torch_xla 2.8), then restart.",
            code=snippets.SHOW_VERSIONS,
        ),
    ),
    "torchvision": (
        Advice(
            "versions",
            "Install the pair that matches torch_xla, then restart: for 2.8, "
            "`pip install torch==2.8.0 torchvision==0.23.0`.",
        ),
    ),
    "libtpu": (_MATCHING_LIBTPU,),
    "tensorflow": (
        Advice(
            "tensorflow",
            "Run `pip uninstall -y tensorflow`, then restart.",
            "If you need it for data or TensorBoard, install `tensorflow-cpu` in its place.",
        ),
    ),
    "removed": (
        Advice(
            "upgrade",
            "If a library makes the call, upgrade that library, and restart.",
            "transformers, Accelerate and Lightning all used names that 2.7 removed.",
        ),
    ),
    "initialized": (
        Advice(
            "restart",
            "Restart the kernel, and use the device only inside the function that you launch.",
            code=snippets.LAUNCH,
        ),
        _USE_THE_MAGIC,
    ),
    "nprocs": (Advice("nprocs", "Leave out `nprocs`.", code=snippets.LAUNCH), _USE_THE_MAGIC),
    "spawn": (Advice("fork", 'Pass `start_method="fork"`.', code=snippets.LAUNCH), _USE_THE_MAGIC),
    "forked_autograd": (
        Advice("restart", "Restart the kernel, and skip the cells that train in the notebook."),
        _USE_THE_MAGIC,
    ),
    "early_backward": (
        Advice(
            "restart",
            "Restart the kernel, and call `torch_xla.device()` before any backward pass.",
            "If you spawn the cores, skip the cells that train in the notebook instead.",
        ),
        _USE_THE_MAGIC,
    ),
    "preset_variables": (
        Advice("environment", "Remove the preset variables.", code=snippets.CLEAR_PRESETS),
        _USE_THE_MAGIC,
    ),
    "checkpointing": (
        Advice(
            "checkpointing",
            "Use torch_xla's checkpoint in place of torch's, or of the library's switch.",
            code=snippets.XLA_CHECKPOINT,
        ),
        Advice(
            "no_checkpointing",
            "Or switch it off, if the step fits without: `gradient_checkpointing=False`.",
            "Some trainers, such as TRL's, have it on by default.",
        ),
    ),
    "saving": (
        Advice(
            "save",
            "Save a copy on the host: pass it to `save_file`, or as "
            "`save_pretrained(folder, state_dict=state)`.",
            code=snippets.STATE_ON_HOST,
        ),
    ),
    "float16": (
        Advice(
            "bfloat16",
            "Replace `.half()` and `torch.float16` by `.bfloat16()` and `torch.bfloat16`.",
            'In Lightning, pass `precision="bf16-true"`; in transformers, `bf16=True` in '
            "place of `fp16=True`.",
        ),
    ),
    "gpu_only": (
        Advice(
            "remove",
            "Remove the option: `quantization_config`, `attn_implementation`, an 8-bit "
            "`optim`, `fused=True` or `tf32=True`.",
        ),
        Advice(
            "shard",
            "If the model is then too large, load it with `dtype=torch.bfloat16`, and call "
            "`xla_magics.shard(model)` under `%%tpu_step --spmd`.",
        ),
    ),
    "inductor": (Advice("remove", 'Remove `torch.compile`, or give it `backend="openxla"`.'),),
    "on_host": (
        Advice(
            "move",
            "In the cell that trains, call `model.to(device)`, and move each tensor that the "
            "step uses, such as a loss's class weights, in the same way.",
        ),
    ),
    "no_spmd": (
        Advice(
            "spmd",
            "Run the cell with `%%tpu_step --spmd`.",
            "In a script, call `xr.use_spmd()` before any use of the device.",
        ),
    ),
    "mixed_layouts": (
        Advice(
            "pin_layout",
            "Pass `pin_layout=False` to `xm.optimizer_step` and to every `xm` collective.",
            "Or put `torch_xla.sync()` between the two kinds.",
        ),
    ),
    "no_data": (
        Advice(
            "earlier_error",
            "Cure the first error, above this one or in an earlier cell. Then restart the "
            "kernel, and build the model again or load a checkpoint.",
            "Catching an OOM and going on with the same model cannot work on XLA.",
        ),
        Advice(
            "sync",
            "If nothing failed, call `torch_xla.sync()` before you save or read the tensor.",
            "To keep a weight's value, `.clone()` it: `.detach()` shares its memory.",
        ),
    ),
    "no_start": (_RESTART, _MATCHING_LIBTPU),
}

_IN_RUNTIME = "after `import torch_xla.runtime as xr`"
# What to write in place of each name that torch_xla has removed.
_REPLACEMENTS = {
    "xrt_world_size": f"`xr.world_size()`, {_IN_RUNTIME}",
    "get_ordinal": f"`xr.global_ordinal()`, {_IN_RUNTIME}",
    "using_pjrt": "`True`: PJRT is the only runtime",
    "xla_device": "`torch_xla.device()`",
    "pjrt": "`torch_xla.runtime`",
    "xla_sharding": "`torch_xla.distributed.spmd`",
    "xla_sharded_tensor": "`torch_xla.distributed.spmd`",
}


def setup_advice(case: Case) -> tuple[Advice, ...]:
    """Return the cures for a setup error, the best first."""
    cures = SETUP_CURES[case.report.form]
    if case.facts.step_line is not None:  # the cell runs under the magic already
        cures = tuple(cure for cure in cures if cure is not _USE_THE_MAGIC)
    name = case.report.missing_name
    if name in _REPLACEMENTS:
        return Advice("replace", f"In place of `{name}`, write {_REPLACEMENTS[name]}."), *cures
    return cures
