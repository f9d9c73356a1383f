"""Errors in starting a TPU, which are often taken for a lack of memory."""

from xla_magics.diagnose import snippets
from xla_magics.diagnose.model import Advice

_USE_THE_MAGIC = Advice("tpu_step", "Or run the cell with `%%tpu_step`, which takes care of this.")
_RESTART = Advice(
    "restart",
    "Restart the kernel, and stop any other notebook or script that uses the TPU.",
    "`fuser /dev/vfio/* /dev/accel*` lists the processes that hold it.",
)

# For each form: the end of the headline, the cause, and the advice.
SETUP_ERRORS: dict[str, tuple[str, str, tuple[Advice, ...]]] = {
    "busy": (
        "the TPU is busy",
        "Another process holds the TPU, and only one can. It may be an earlier run, or this "
        "notebook itself if it has used an XLA device, JAX or TensorFlow.",
        (_RESTART,),
    ),
    "initialized": (
        "the TPU was used before the cores were started",
        "This process touched the XLA device before it spawned the cores. One `xla_device()` or "
        "`.to(device)` in an earlier cell is enough.",
        (
            Advice(
                "restart",
                "Restart the kernel, and use the device only inside the function that you launch.",
                code=snippets.LAUNCH,
            ),
            _USE_THE_MAGIC,
        ),
    ),
    "nprocs": (
        "`nprocs` must be None or 1",
        "Older notebooks pass `nprocs=8`. Today's torch_xla finds the cores itself, and refuses.",
        (Advice("nprocs", "Leave out `nprocs`.", code=snippets.LAUNCH), _USE_THE_MAGIC),
    ),
    "preset_variables": (
        "the environment is set up for one process",
        "Kaggle's image presets `TPU_PROCESS_ADDRESSES`, which keeps torch_xla from starting a "
        "process for each chip.",
        (
            Advice("environment", "Remove the preset variables.", code=snippets.CLEAR_PRESETS),
            _USE_THE_MAGIC,
        ),
    ),
    "versions": (
        "torch and torch_xla do not match",
        "torch_xla loads only with the torch of the same minor version. A `pip install` has "
        "probably replaced torch.",
        (
            Advice(
                "versions",
                "Install the torch that matches (torch 2.8 for torch_xla 2.8), then restart.",
                code=snippets.SHOW_VERSIONS,
            ),
        ),
    ),
    "libtpu": (
        "libtpu does not match the framework",
        "Each release of torch_xla, JAX and TensorFlow needs its own libtpu, and installing or "
        "importing one can replace another's.",
        (Advice("versions", 'Run `pip install "torch_xla[tpu]==<your version>"`, and restart.'),),
    ),
    "no_start": (
        "the TPU did not start",
        "The runtime failed before any model was loaded. The rest of its message names the step "
        "that failed.",
        (_RESTART,),
    ),
}
