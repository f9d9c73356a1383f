"""The commonest TPU errors that are not a lack of memory: their wordings, causes and cures."""

from dataclasses import dataclass

from xla_magics.advice import snippets
from xla_magics.base.installation import COLAB_RUNTIME
from xla_magics.diagnose.model import Advice


@dataclass(frozen=True)
class SetupError:
    title: str  # it ends the headline
    phrases: tuple[str, ...]  # as a Signature's
    cause: str
    advice: tuple[Advice, ...]
    is_vague: bool = False  # other errors end in these words too, and outrank it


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

SETUP_ERRORS: dict[str, SetupError] = {
    "busy": SetupError(
        "the TPU is busy",
        (
            r"open\(/dev/(?:vfio|accel).{0,12}(?:device or|operation not)",
            "tpu is already in use",
            "libtpu(?:.so)? (?:is)? already in use",
            "libtpu multi-process lockfile",
        ),
        "Another process holds the TPU, and only one can. It may be an earlier run, or this "
        "notebook itself if it has used an XLA device, JAX or TensorFlow.",
        (_RESTART,),
    ),
    "no_tpu": SetupError(
        "no TPU was found",
        (
            "no tpu devices (?:were)? found",
            "no (?:jellyfish|ba16) devices? found",
            "xlaaccelerator.? can not run on your system",
            "tpuaccelerator.? can not run on your system",
            "pjrt_device is not set",
            "no devices of tpu kind",
        ),
        "The session has no TPU, or torch_xla cannot see it: its libtpu is missing, or "
        "`PJRT_DEVICE` names something else.",
        (_CHOOSE_A_TPU, _MATCHING_LIBTPU),
    ),
    "old_runtime": SetupError(
        "the code is for TPUs that no longer exist",
        (
            "missing xla configuration",
            "keyerror: '(?:colab_tpu_addr|tpu_name|tpu_ip(?:_address)?|xrt_tpu_config)'",
            "make sure to select tpu from edit",
            "failed to retrieve mesh configuration",
            "failed to connect to client mesh master",
            "please provide a tpu name to connect to",
        ),
        "It looks for a TPU on another machine, by an address or through XRT. Today's TPUs on "
        "Kaggle and Colab are in the notebook's own machine, and have no address.",
        (
            Advice(
                "old_setup",
                "Delete the cell that runs `env-setup.py`, installs `cloud-tpu-client` or an old "
                "wheel, or reads the TPU's address. Then start a new session, with a TPU.",
                'The installed torch_xla needs no set-up. In TensorFlow, pass `tpu="local"`.',
            ),
            _CHOOSE_A_TPU,
        ),
    ),
    "not_installed": SetupError(
        "torch_xla is not installed",
        (
            "no module named '(?:torch_xla|_xlac)'",
            "torch_xla.{0,80}whl is not a supported wheel",
            "no matching distribution found for torch.xla",
        ),
        "Kaggle has it only in a TPU session. Colab's default TPU runtime has PyTorch's own `tpu` "
        "device in its place. A wheel from an older notebook is for an older Python.",
        (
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
    ),
    "libpython": SetupError(
        "torch_xla cannot find Python's shared library",
        (r"libpython[\d.m]{1,8}so[\d.]{0,8}: cannot open shared",),
        "torch_xla is linked against libpython, which conda and uv keep outside the library path.",
        (
            Advice(
                "library_path",
                "Add the folder that this prints to `LD_LIBRARY_PATH`, before Python starts.",
                "If libpython is not there, install it: `apt install libpython3-dev`.",
                snippets.SHOW_LIBRARY_FOLDER,
            ),
        ),
    ),
    "versions": SetupError(
        "torch and torch_xla do not match",
        ("_xlac.{0,80} undefined symbol",),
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
    "torchvision": SetupError(
        "torch and torchvision do not match",
        ("operator torchvision::nms does not exist",),
        "Each torchvision loads only with its own torch. A `pip install` has replaced one of them.",
        (
            Advice(
                "versions",
                "Install the pair that matches torch_xla, then restart: for 2.8, "
                "`pip install torch==2.8.0 torchvision==0.23.0`.",
            ),
        ),
    ),
    "libtpu": SetupError(
        "libtpu does not match the framework",
        (
            "unexpected pjrt_.{0,40} size",
            "mismatched pjrt plugin",
            "plugin pjrt api version .{0,24} is older than",
            "libtpu.so: cannot open shared",
            "libtpu version mismatch",
        ),
        "Each release of torch_xla, JAX and TensorFlow needs its own libtpu, and installing or "
        "importing one can replace another's.",
        (_MATCHING_LIBTPU,),
    ),
    "tensorflow": SetupError(
        "TensorFlow has loaded a libtpu that is not its own",
        ("tpu[a-z_]{1,60} not available in this library",),
        "transformers and TensorBoard import TensorFlow where it is installed, and it opens the "
        "TPU with torch_xla's or JAX's libtpu.",
        (
            Advice(
                "tensorflow",
                "Run `pip uninstall -y tensorflow`, then restart.",
                "If you need it for data or TensorBoard, install `tensorflow-cpu` in its place.",
            ),
        ),
    ),
    "removed": SetupError(
        "this torch_xla does not have that name",
        (
            r"module 'torch_xla[\w.]{0,60}' has no attribute '(\w{1,60})'",
            r"cannot import name '(\w{1,60})' from 'torch_xla",
            r"no module named 'torch_xla[\w.]{0,60}\.(\w{1,60})'",
        ),
        "The code, or a library that it calls, was written for another release of torch_xla. "
        "If the name is your own line's, check its spelling too.",
        (
            Advice(
                "upgrade",
                "If a library makes the call, upgrade that library, and restart.",
                "transformers, Accelerate and Lightning all used names that 2.7 removed.",
            ),
        ),
    ),
    "initialized": SetupError(
        "the TPU was used before the cores were started",
        (
            "runtime is already initialized",
            "cannot replicate if number of devices",
            "initializecomputationclient.{0,2} can only be called",
            "check failed: !g_computation_client_initialized",
            "accessing the xla device before processes have spawned",
            "accelerator should only be initialized inside",
        ),
        "This process touched the XLA device before it spawned the cores. One `xla_device()`, "
        "`.to(device)` or `Accelerator()` in an earlier cell is enough.",
        (
            Advice(
                "restart",
                "Restart the kernel, and use the device only inside the function that you launch.",
                code=snippets.LAUNCH,
            ),
            _USE_THE_MAGIC,
        ),
    ),
    "nprocs": SetupError(
        "`nprocs` must be None or 1",
        ("unsupported nprocs",),
        "Older notebooks pass `nprocs=8`. Today's torch_xla finds the cores itself, and refuses.",
        (Advice("nprocs", "Leave out `nprocs`.", code=snippets.LAUNCH), _USE_THE_MAGIC),
    ),
    "spawn": SetupError(
        "spawned processes cannot see the notebook's code",
        (r"can't get attribute .{1,80} on <module '__main__' \((?:built-in|<class)",),
        "The default start method, `spawn`, imports your function from a file, and a notebook has "
        "none. Each process ends at once.",
        (Advice("fork", 'Pass `start_method="fork"`.', code=snippets.LAUNCH), _USE_THE_MAGIC),
    ),
    "forked_autograd": SetupError(
        "the notebook ran a backward pass before the cores were forked",
        ("unable to handle autograd's threading in combination with fork",),
        "A backward pass in the notebook starts threads that a forked process does not inherit.",
        (
            Advice("restart", "Restart the kernel, and skip the cells that train in the notebook."),
            _USE_THE_MAGIC,
        ),
    ),
    "early_backward": SetupError(
        "a backward pass ran on the CPU before the device was started",
        (r"device_ready_queues_.{0,12} internal assert failed",),
        "torch's first backward pass fixes which devices it knows. The XLA device came later, so "
        "no backward pass can run on it in this process, or in one forked from it.",
        (
            Advice(
                "restart",
                "Restart the kernel, and call `torch_xla.device()` before any backward pass.",
                "If you spawn the cores, skip the cells that train in the notebook instead.",
            ),
            _USE_THE_MAGIC,
        ),
    ),
    "preset_variables": SetupError(
        "the environment is set up for one process",
        (
            r"worker addresses,? got \d",
            "slice_builder_worker_addresses",
            # A healthy single process says this of port 8471.
            r"could not find slicebuilder port (?!8471)\d{4}",
        ),
        "Kaggle's image presets `TPU_PROCESS_ADDRESSES`, which keeps torch_xla from starting a "
        "process for each chip.",
        (
            Advice("environment", "Remove the preset variables.", code=snippets.CLEAR_PRESETS),
            _USE_THE_MAGIC,
        ),
    ),
    "checkpointing": SetupError(
        "torch's gradient checkpointing does not run on XLA",
        (
            "module 'torch' has no attribute 'xla'",
            "no module named 'torch.xla'",
            "xla currently does not support use_reentrant",
        ),
        "`torch.utils.checkpoint`, which `gradient_checkpointing_enable()` uses too, looks for a "
        "`torch.xla` that does not exist. torch_xla has its own, for `use_reentrant=True` only.",
        (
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
    ),
    "saving": SetupError(
        "safetensors cannot read tensors on an XLA device",
        ("data pointer on an invalid python storage",),
        "It reads a tensor's memory directly, and a device tensor has none on the host. "
        "`save_pretrained` goes through it.",
        (
            Advice(
                "save",
                "Save a copy on the host: pass it to `save_file`, or as "
                "`save_pretrained(folder, state_dict=state)`.",
                code=snippets.STATE_ON_HOST,
            ),
        ),
    ),
    "float16": SetupError(
        "this torch_xla cannot compute in float16",
        (
            "unsupported xla type:? 10",  # F16, in XLA's PrimitiveType
            "xla type not supported: 10",
            "type not supported: half",
            "fp16 mixed precision is not supported on 'xla'",
        ),
        "The code asks for float16, as code for a GPU does. A TPU's 16-bit type is bfloat16.",
        (
            Advice(
                "bfloat16",
                "Replace `.half()` and `torch.float16` by `.bfloat16()` and `torch.bfloat16`.",
                'In Lightning, pass `precision="bf16-true"`; in transformers, `bf16=True` in '
                "place of `fp16=True`.",
            ),
        ),
    ),
    "gpu_only": SetupError(
        "the code asks for what only a GPU has",
        (
            "quantization requires .{0,30}bitsandbytes",
            "in order to use bitsandbytes optimizers",
            r"flashattention\d has been toggled on",
            "requires all the params to be floating point .{0,200} and xla",
            "tf32 requires ampere",
        ),
        "bitsandbytes, FlashAttention, fused optimizers and TF32 have no code for a TPU, so "
        "installing them does not help.",
        (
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
    ),
    "inductor": SetupError(
        "`torch.compile`'s default backend is not for XLA",
        ("inductorerror: keyerror: 'xla'",),
        "It writes code for a GPU or a CPU. XLA compiles each step by itself.",
        (Advice("remove", 'Remove `torch.compile`, or give it `backend="openxla"`.'),),
    ),
    "on_host": SetupError(
        "a tensor is still on the host",
        ("input tensor is not an xla tensor",),
        'An operation got tensors on the device and on the host. A notebook that chose `"cuda" if '
        '… else "cpu"` has its model on the host.',
        (
            Advice(
                "move",
                "In the cell that trains, call `model.to(device)`, and move each tensor that the "
                "step uses, such as a loss's class weights, in the same way.",
            ),
        ),
    ),
    "no_spmd": SetupError(
        "sharding needs SPMD",
        ("please enable spmd via",),
        "The code shards a tensor, in a process that runs one replica.",
        (
            Advice(
                "spmd",
                "Run the cell with `%%tpu_step --spmd`.",
                "In a script, call `xr.use_spmd()` before any use of the device.",
            ),
        ),
    ),
    "mixed_layouts": SetupError(
        "the collectives of one step differ in `pin_layout`",
        ("mix of layout constrained and unconstrained",),
        "`xm.optimizer_step` and most `xm` collectives pin their layout, and `torch.distributed`'s "
        "do not. One graph cannot hold both kinds.",
        (
            Advice(
                "pin_layout",
                "Pass `pin_layout=False` to `xm.optimizer_step` and to every `xm` collective.",
                "Or put `torch_xla.sync()` between the two kinds.",
            ),
        ),
    ),
    "no_data": SetupError(
        "a tensor on the device has lost its data",
        (
            r"check failed: (?:data\(\)->)? tensor_data",
            r"check failed: [\w>-]{0,20} hasvalue\(\)",
            "while an async operation is in flight",
            "buffer with shape .{1,80} is (?:deleted|null)",
            "buffer has been deleted or donated",
            "called on deleted or donated buffer",
        ),
        "An earlier step failed, often for lack of memory, and took with it every tensor that it "
        "was to write, weights included. If nothing failed, a step reused the tensor's memory.",
        (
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
        is_vague=True,
    ),
    "no_start": SetupError(
        "the TPU did not start",
        (
            "tpu (?:platform)? initialization failed",
            "failed to get global tpu topology",
            "check failed: tpu_status.ok",
            "failed to establish slicebuilder grpc channel",
            "failed to get tpu metadata",
            "runtimeerror: unable to initialize backend 'tpu'",
        ),
        "The runtime failed before any model was loaded, and these words do not say why. Usual "
        "causes: another process has held the TPU, or libtpu does not match the framework.",
        (_RESTART, _MATCHING_LIBTPU),
        is_vague=True,
    ),
}

_IN_RUNTIME = "after `import torch_xla.runtime as xr`"
_REPLACEMENTS = {
    "xrt_world_size": f"`xr.world_size()`, {_IN_RUNTIME}",
    "get_ordinal": f"`xr.global_ordinal()`, {_IN_RUNTIME}",
    "using_pjrt": "`True`: PJRT is the only runtime",
    "xla_device": "`torch_xla.device()`",
    "pjrt": "`torch_xla.runtime`",
    "xla_sharding": "`torch_xla.distributed.spmd`",
    "xla_sharded_tensor": "`torch_xla.distributed.spmd`",
}


def setup_advice(form: str, name: str | None) -> tuple[Advice, ...]:
    """`name` is the one that torch_xla lacks."""
    advice = SETUP_ERRORS[form].advice
    if name in _REPLACEMENTS:
        return Advice("replace", f"In place of `{name}`, write {_REPLACEMENTS[name]}."), *advice
    return advice
