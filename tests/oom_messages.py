"""Messages written for these tests, in the formats that the real tools print."""

from xla_magics.base.figures import GIB, MIB

CAPACITY = round(15.75 * GIB)


def entry(number, size, shape, unpadded=None, operator=""):
    lines = [
        f"  {number}. Size: {size}",
        *([f"     Operator: {operator}"] if operator else []),
        f"     Shape: {shape}",
        f"     Unpadded size: {unpadded or size}",
        f"     XLA label: fusion.{number} = fusion(copy.7), kind=kLoop",
        "     Allocation type: HLO temp",
        "     ==========================",
    ]
    return "\n".join(lines) + "\n\n"


def headline(used):
    return (
        "XLA:TPU compile permanent error. Ran out of memory in memory space hbm. "
        f"Used {used:.2f}G of 15.75G hbm. Exceeded hbm capacity by {used - 15.75:.2f}G.\n"
    )


def report(program, entries="", arguments=0.0, unpadded=None):
    return f"""{headline(program + arguments)}
Total hbm usage >= {program + arguments + 0.25:.2f}G:
    reserved        258.00M
    program          {program:.2f}G
    arguments        {f"{arguments:.2f}G" if arguments else "0B"}

Output size 0B; shares 0B with arguments.

Program hbm requirement {program:.2f}G:
    HLO temp         {program:.2f}G (90.0% utilization: Unpadded ({unpadded or program:.2f}G) \
Padded ({program:.2f}G), 0.1% fragmentation (24.00M))

  Largest program allocations in hbm:

{entries}"""


PLACE = 'op_type="aten__softmax" op_name="block/attn" source_file="/My Drive/net.py" source_line=41'
ATTENTION = report(
    22.0,
    entry(1, "2.00G", "f32[32,16,1024,1024]{3,2,1,0:T(8,128)}", operator=PLACE)
    + entry(2, "2.00G", "f32[32,16,1024,1024]{3,2,1,0:T(8,128)}")
    + entry(3, "512.00M", "f32[32,1024,4096]{2,1,0:T(8,128)}")
    + entry(4, "128.00M", "f32[32,1024,1024]{2,1,0:T(8,128)}"),
)
CONVOLUTION = report(
    30.0, "".join(entry(n, "1.00G", "f32[256,64,128,128]{0,1,3,2:T(8,128)}") for n in (1, 2, 3))
)
PADDING = report(20.0, entry(1, "16.00G", "f32[33554432,4]{1,0:T(8,128)}", "512.00M"), unpadded=4.5)
WEIGHTS = report(3.0, arguments=18.0)
UNSYNCED = report(40.0, entry(1, "16.00M", "f32[8,512,1024]{2,1,0:T(8,128)}"))
BUFFER = (
    "RESOURCE_EXHAUSTED: Error allocating device buffer: Attempting to allocate 48.00M. "
    "That was not possible. There are 12.50M free.; (0x0x0_HBM0)"
)
PROGRAM = (
    "Error loading program: Attempting to reserve 12.00G at the bottom of memory. That was not "
    "possible. There are 9.00G free, 0B reserved, and 9.00G reservable."
)
FRAGMENTED = PROGRAM.replace("9.00G free", "13.00G free")
HUGE_TENSOR = (
    "Allocation (size=34359738368) would exceed memory (size=17179869184) :: #allocation9 "
    "[shape = 'f32[64,1024,131072]{2,1,0:T(8,128)}', space=hbm, size = 0xffff]"
)
CUDA = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 512.00 MiB. GPU 0 has a total "
    "capacity of 14.50 GiB of which 96.00 MiB is free. Of the allocated memory 14.00 GiB is "
    "allocated by PyTorch, and 64.00 MiB is reserved by PyTorch but unallocated."
)
CUDA_FRAGMENTED = CUDA.replace("14.00 GiB", "10.00 GiB").replace("64.00 MiB", "4.00 GiB")
TENSORFLOW = (
    "OOM when allocating tensor with shape[8,32,100,100] and type half on "
    "/job:localhost/replica:0/task:0/device:GPU:0 by allocator GPU_0_bfc"
)
KILLED = "ProcessExitedException: process 3 terminated with signal SIGKILL"
NPROCS = "ValueError: Unsupported nprocs (8). Please use nprocs=1 or None (default)."
PRESETS = "Invalid --slice_builder_worker_addresses specified. Expected 4 worker addresses, got 1."
MISMATCH = "ImportError: /lib/_XLAC.cpython-312-x86_64-linux-gnu.so: undefined symbol: _ZN3c10"

# Each with its kind and the figures that it states.
MESSAGES = {
    "report": (
        ATTENTION,
        "hbm_compile",
        {"used": 22 * GIB, "capacity": CAPACITY, "exceeded": 6.25 * GIB},
    ),
    "huge tensor": (HUGE_TENSOR, "hbm_compile", {"requested": 32 * GIB, "capacity": 16 * GIB}),
    "temporaries": (
        "Ran out of memory on HBM, the total memory required for HLO temporaries (40.50G) "
        "exceeds available HBM (31.25G).",
        "hbm_compile",
        {"used": 40.5 * GIB, "capacity": 31.25 * GIB},
    ),
    "sparse core": (
        "TPU TensorCore Hbm usage: 4.00G, SparseCore Hbm usage 99.00G, exceeding available "
        "bytes: 95.00G",
        "hbm_compile",
        {"capacity": 95 * GIB},
    ),
    "early abort": (
        "Compilation failure: Aborting compilation early because it's unlikely to have enough "
        "device memory. Requires 2.00T, has 15.50G available.",
        "hbm_compile",
        {"used": 2048 * GIB, "capacity": 15.5 * GIB},
    ),
    "shortened": (
        "it says used 20.00G of 15.75G hbm",
        "hbm_compile",
        {"used": 20 * GIB, "capacity": CAPACITY},
    ),
    "sflag": (
        "Ran out of memory in memory space sflag. Used 2.5K of 2.0K sflag.",
        "vmem",
        {"used": 2560, "capacity": 2048},
    ),
    "offloaded": (
        "Ran out of memory in memory space host. Used 150.00G of 128.00G host. Exceeded host "
        "capacity by 22.00G.",
        "host_ram",
        {"used": 150 * GIB, "capacity": 128 * GIB, "exceeded": 22 * GIB},
    ),
    "torch on a cpu": (
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 4096 bytes.",
        "host_ram",
        {"requested": 4096},
    ),
    "buffer": (BUFFER, "hbm_runtime", {"requested": 48 * MIB, "free": 12.5 * MIB}),
    "program": (PROGRAM, "hbm_runtime", {"requested": 12 * GIB, "free": 9 * GIB}),
    "request": (
        "Failed to allocate request for 1.17MiB (1228800B) on device ordinal 2",
        "hbm_runtime",
        {"requested": 1228800},
    ),
    "bytes": (
        "Could not allocate 4096 bytes in memory 0x0x0_HBM0",
        "hbm_runtime",
        {"requested": 4096},
    ),
    "smem": (
        "Ran out of memory in memory space smem. Used 1.25M of 1.00M smem. Exceeded smem "
        "capacity by 256.0K.",
        "vmem",
        {"used": 1.25 * MIB, "capacity": MIB, "exceeded": MIB / 4},
    ),
    "scoped": (
        "Ran out of memory in memory space vmem while allocating on stack for %fusion.3. Scoped "
        "allocation with size 20.00M and limit 16.00M exceeded scoped vmem limit by 4.00M.",
        "vmem",
        {"used": 20 * MIB, "capacity": 16 * MIB, "exceeded": 4 * MIB},
    ),
    "vmem tensor": (
        HUGE_TENSOR.replace("space=hbm", "space=vmem"),
        "vmem",
        {"requested": 32 * GIB, "capacity": 16 * GIB},
    ),
    "cuda": (CUDA, "gpu", {"requested": 512 * MIB, "capacity": 14.5 * GIB, "free": 96 * MIB}),
    "old cuda": (
        "CUDA out of memory. Tried to allocate 2.00 GiB (GPU 0; 16.00 GiB total capacity; "
        "14.00 GiB already allocated; 0 bytes free; 14.50 GiB reserved in total by PyTorch)",
        "gpu",
        {"requested": 2 * GIB, "capacity": 16 * GIB, "free": 0},
    ),
    "cuda driver": ("RuntimeError: CUDA error: out of memory", "gpu", {}),
    "tensorflow": (TENSORFLOW, "gpu", {}),
    "tensorflow on a cpu": (TENSORFLOW.replace("GPU", "CPU"), "host_ram", {}),
    "numpy": (
        "Unable to allocate 128. GiB for an array with shape (131072, 131072)",
        "host_ram",
        {"requested": 128 * GIB},
    ),
    "xla on a cpu": ("Out of memory allocating 4096 bytes.", "host_ram", {"requested": 4096}),
    "memory error": ("Traceback (most recent call last):\nMemoryError", "host_ram", {}),
    "bus error": ("DataLoader worker (pid 7) is killed by signal: Bus error.", "host_ram", {}),
    "killed": (KILLED, "host_ram", {}),
    "exit code": ("The job ended with exit code 137", "host_ram", {}),
    "nprocs": (NPROCS, "setup", {}),
    "presets": (PRESETS, "setup", {}),
    "mismatch": (MISMATCH, "setup", {}),
    "libpython": ("ImportError: libpython3.12.so.1.0: cannot open shared object file", "setup", {}),
    "checkpointing": ("AttributeError: module 'torch' has no attribute 'xla'", "setup", {}),
    "saving": ("Attempted to access the data pointer on an invalid python storage.", "setup", {}),
    "busy": ("ABORTED: The TPU is already in use by process with pid 12.", "setup", {}),
}


def traceback(*functions, file="/kaggle/working/train.py"):
    frames = (f'  File "{file}", line 7, in {name}\n    result = call()\n' for name in functions)
    return f"Traceback (most recent call last):\n{''.join(frames)}RuntimeError: "


EVALUATION = traceback("main", "train_fold", "valid_fn", "forward") + ATTENTION
PREDICTIONS = traceback("evaluation_loop", "nested_concat", file="transformers/trainer.py") + CUDA
