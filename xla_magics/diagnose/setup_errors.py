"""The commonest TPU errors that are not a lack of memory: their wordings and their causes.

Each has its cures under the same key in advice/setup_advice.py.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class SetupError:
    """One such error: how to recognise it, and what to say of it."""

    title: str  # the end of the headline
    phrases: tuple[str, ...]  # any of which shows it; each is written as a `Signature.phrase`
    cause: str
    is_vague: bool = False  # other errors end in these words too, and outrank it


SETUP_ERRORS: dict[str, SetupError] = {
    "busy": SetupError(
        title="the TPU is busy",
        phrases=(
            r"open\(/dev/(?:vfio|accel).{0,12}(?:device or|operation not)",
            "tpu is already in use",
            "libtpu(?:.so)? (?:is)? already in use",
            "libtpu multi-process lockfile",
        ),
        cause=(
            "Another process holds the TPU, and only one can. It may be an earlier run, or this "
            "notebook itself if it has used an XLA device, JAX or TensorFlow."
        ),
    ),
    "no_tpu": SetupError(
        title="no TPU was found",
        phrases=(
            "no tpu devices (?:were)? found",
            "no (?:jellyfish|ba16) devices? found",
            "xlaaccelerator.? can not run on your system",
            "tpuaccelerator.? can not run on your system",
            "pjrt_device is not set",
            "no devices of tpu kind",
        ),
        cause=(
            "The session has no TPU, or torch_xla cannot see it: its libtpu is missing, or "
            "`PJRT_DEVICE` names something else."
        ),
    ),
    "old_runtime": SetupError(
        title="the code is for TPUs that no longer exist",
        phrases=(
            "missing xla configuration",
            "keyerror: '(?:colab_tpu_addr|tpu_name|tpu_ip(?:_address)?|xrt_tpu_config)'",
            "make sure to select tpu from edit",
            "failed to retrieve mesh configuration",
            "failed to connect to client mesh master",
            "please provide a tpu name to connect to",
        ),
        cause=(
            "It looks for a TPU on another machine, by an address or through XRT. Today's TPUs on "
            "Kaggle and Colab are in the notebook's own machine, and have no address."
        ),
    ),
    "not_installed": SetupError(
        title="torch_xla is not installed",
        phrases=(
            "no module named '(?:torch_xla|_xlac)'",
            "torch_xla.{0,80}whl is not a supported wheel",
            "no matching distribution found for torch.xla",
        ),
        cause=(
            "Kaggle has it only in a TPU session. Colab's default TPU runtime has PyTorch's own "
            "`tpu` device in its place. A wheel from an older notebook is for an older Python."
        ),
    ),
    "libpython": SetupError(
        title="torch_xla cannot find Python's shared library",
        phrases=(r"libpython[\d.m]{1,8}so[\d.]{0,8}: cannot open shared",),
        cause=(
            "torch_xla is linked against libpython, which conda and uv keep outside the library "
            "path."
        ),
    ),
    "versions": SetupError(
        title="torch and torch_xla do not match",
        phrases=("_xlac.{0,80} undefined symbol",),
        cause=(
            "torch_xla loads only with the torch of the same minor version. A `pip install` has "
            "probably replaced torch."
        ),
    ),
    "torchvision": SetupError(
        title="torch and torchvision do not match",
        phrases=("operator torchvision::nms does not exist",),
        cause=(
            "Each torchvision loads only with its own torch. A `pip install` has replaced one of "
            "them."
        ),
    ),
    "libtpu": SetupError(
        title="libtpu does not match the framework",
        phrases=(
            "unexpected pjrt_.{0,40} size",
            "mismatched pjrt plugin",
            "plugin pjrt api version .{0,24} is older than",
            "libtpu.so: cannot open shared",
            "libtpu version mismatch",
        ),
        cause=(
            "Each release of torch_xla, JAX and TensorFlow needs its own libtpu, and installing or "
            "importing one can replace another's."
        ),
    ),
    "tensorflow": SetupError(
        title="TensorFlow has loaded a libtpu that is not its own",
        phrases=("tpu[a-z_]{1,60} not available in this library",),
        cause=(
            "transformers and TensorBoard import TensorFlow where it is installed, and it opens "
            "the TPU with torch_xla's or JAX's libtpu."
        ),
    ),
    "removed": SetupError(
        title="this torch_xla does not have that name",
        phrases=(
            r"module 'torch_xla[\w.]{0,60}' has no attribute '(\w{1,60})'",
            r"cannot import name '(\w{1,60})' from 'torch_xla",
            r"no module named 'torch_xla[\w.]{0,60}\.(\w{1,60})'",
        ),
        cause=(
            "The code, or a library that it calls, was written for another release of torch_xla. "
            "If the name is your own line's, check its spelling too."
        ),
    ),
    "initialized": SetupError(
        title="the TPU was used before the cores were started",
        phrases=(
            "runtime is already initialized",
            "cannot replicate if number of devices",
            "initializecomputationclient.{0,2} can only be called",
            "check failed: !g_computation_client_initialized",
            "accessing the xla device before processes have spawned",
            "accelerator should only be initialized inside",
        ),
        cause=(
            "This process touched the XLA device before it spawned the cores. One `xla_device()`, "
            "`.to(device)` or `Accelerator()` in an earlier cell is enough."
        ),
    ),
    "nprocs": SetupError(
        title="`nprocs` must be None or 1",
        phrases=("unsupported nprocs",),
        cause=(
            "Older notebooks pass `nprocs=8`. Today's torch_xla finds the cores itself, and "
            "refuses."
        ),
    ),
    "spawn": SetupError(
        title="spawned processes cannot see the notebook's code",
        phrases=(r"can't get attribute .{1,80} on <module '__main__' \((?:built-in|<class)",),
        cause=(
            "The default start method, `spawn`, imports your function from a file, and a notebook "
            "has none. Each process ends at once."
        ),
    ),
    "forked_autograd": SetupError(
        title="the notebook ran a backward pass before the cores were forked",
        phrases=("unable to handle autograd's threading in combination with fork",),
        cause=(
            "A backward pass in the notebook starts threads that a forked process does not inherit."
        ),
    ),
    "early_backward": SetupError(
        title="a backward pass ran on the CPU before the device was started",
        phrases=(r"device_ready_queues_.{0,12} internal assert failed",),
        cause=(
            "torch's first backward pass fixes which devices it knows. The XLA device came later, "
            "so no backward pass can run on it in this process, or in one forked from it."
        ),
    ),
    "preset_variables": SetupError(
        title="the environment is set up for one process",
        phrases=(
            r"worker addresses,? got \d",
            "slice_builder_worker_addresses",
            # A healthy single process says this of port 8471.
            r"could not find slicebuilder port (?!8471)\d{4}",
        ),
        cause=(
            "Kaggle's image presets `TPU_PROCESS_ADDRESSES`, which keeps torch_xla from starting a "
            "process for each chip."
        ),
    ),
    "checkpointing": SetupError(
        title="torch's gradient checkpointing does not run on XLA",
        phrases=(
            "module 'torch' has no attribute 'xla'",
            "no module named 'torch.xla'",
            "xla currently does not support use_reentrant",
        ),
        cause=(
            "`torch.utils.checkpoint`, which `gradient_checkpointing_enable()` uses too, looks for "
            "a `torch.xla` that does not exist. torch_xla has its own, for `use_reentrant=True` "
            "only."
        ),
    ),
    "saving": SetupError(
        title="safetensors cannot read tensors on an XLA device",
        phrases=("data pointer on an invalid python storage",),
        cause=(
            "It reads a tensor's memory directly, and a device tensor has none on the host. "
            "`save_pretrained` goes through it."
        ),
    ),
    "float16": SetupError(
        title="this torch_xla cannot compute in float16",
        phrases=(
            "unsupported xla type:? 10",  # F16, in XLA's PrimitiveType
            "xla type not supported: 10",
            "type not supported: half",
            "fp16 mixed precision is not supported on 'xla'",  # Accelerate 1.16
            "fp16 mixed precision requires a device in .{0,100}not 'xla'",  # Accelerate 1.14
        ),
        cause="The code asks for float16, as code for a GPU does. A TPU's 16-bit type is bfloat16.",
    ),
    "gpu_only": SetupError(
        title="the code asks for what only a GPU has",
        phrases=(
            "quantization requires .{0,30}bitsandbytes",
            "in order to use bitsandbytes optimizers",
            r"flashattention\d has been toggled on",
            "requires all the params to be floating point .{0,200} and xla",
            "tf32 requires ampere",
        ),
        cause=(
            "bitsandbytes, FlashAttention, fused optimizers and TF32 have no code for a TPU, so "
            "installing them does not help."
        ),
    ),
    "inductor": SetupError(
        title="`torch.compile`'s default backend is not for XLA",
        phrases=("inductorerror: keyerror: 'xla'",),
        cause="It writes code for a GPU or a CPU. XLA compiles each step by itself.",
    ),
    "on_host": SetupError(
        title="a tensor is still on the host",
        phrases=("input tensor is not an xla tensor",),
        cause=(
            'An operation got tensors on the device and on the host. A notebook that chose `"cuda" '
            'if … else "cpu"` has its model on the host.'
        ),
    ),
    "no_spmd": SetupError(
        title="sharding needs SPMD",
        phrases=("please enable spmd via",),
        cause="The code shards a tensor, in a process that runs one replica.",
    ),
    "mixed_layouts": SetupError(
        title="the collectives of one step differ in `pin_layout`",
        phrases=("mix of layout constrained and unconstrained",),
        cause=(
            "`xm.optimizer_step` and most `xm` collectives pin their layout, and "
            "`torch.distributed`'s do not. One graph cannot hold both kinds."
        ),
    ),
    "no_data": SetupError(
        title="a tensor on the device has lost its data",
        phrases=(
            r"check failed: (?:data\(\)->)? tensor_data",
            r"check failed: [\w>-]{0,20} hasvalue\(\)",
            "while an async operation is in flight",
            "buffer with shape .{1,80} is (?:deleted|null)",
            "buffer has been deleted or donated",
            "called on deleted or donated buffer",
        ),
        cause=(
            "An earlier step failed, often for lack of memory, and took with it every tensor that "
            "it was to write, weights included. If nothing failed, a step reused the tensor's "
            "memory."
        ),
        is_vague=True,
    ),
    "no_start": SetupError(
        title="the TPU did not start",
        phrases=(
            "tpu (?:platform)? initialization failed",
            "failed to get global tpu topology",
            "check failed: tpu_status.ok",
            "failed to establish slicebuilder grpc channel",
            "failed to get tpu metadata",
            "runtimeerror: unable to initialize backend 'tpu'",
        ),
        cause=(
            "The runtime failed before any model was loaded, and these words do not say why. Usual "
            "causes: another process has held the TPU, or libtpu does not match the framework."
        ),
        is_vague=True,
    ),
}
