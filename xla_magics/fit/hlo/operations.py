"""Sorts HLO's opcodes into sets, by what each kind of operation does to memory.

The estimate has no rule for an opcode that is not in `KNOWN`, and says so.
"""


def _opcodes(names: str) -> frozenset[str]:
    return frozenset(names.split())


# These take no memory: XLA chooses layouts in which they are another view of their operand's bytes.
VIEWS = _opcodes("reshape transpose bitcast copy Sharding after-barrier")

# They only choose among their operands' values, so rounding before or after is the same
# (XLA's float_support.cc).
MOVES = _opcodes(
    "broadcast slice dynamic-slice dynamic-update-slice concatenate pad reverse select maximum "
    "minimum clamp abs"
)

# Each element of the result can be computed alone, inside whatever reads it.
FUSIBLE = MOVES | _opcodes(
    "constant iota replica-id partition-id convert bitcast-convert reduce-precision add subtract "
    "multiply divide remainder power negate sign floor ceil round-nearest-afz round-nearest-even "
    "exponential exponential-minus-one log log-plus-one logistic sqrt rsqrt cbrt erf sine cosine "
    "tan tanh atan2 compare is-finite and or xor not shift-left shift-right-logical "
    "shift-right-arithmetic count-leading-zeros popcnt real imag complex map normalize"
)

MATRIX_PRODUCTS = _opcodes("dot convolution")
RANDOM = _opcodes("rng rng-bit-generator")
WINDOWS = _opcodes("reduce-window select-and-scatter")

# Each runs once, and computes its fusible operands as it reads them.
FUSING = MATRIX_PRODUCTS | RANDOM | {"reduce"}

# A rehearsal's collectives are custom calls.
ALL_REDUCES = _opcodes("all-reduce xla_magics_reduce")

# These write over an operand that nothing else needs.
IN_PLACE = ALL_REDUCES | _opcodes("while scatter sort")

# These run other computations, which are estimated apart.
WITH_BODIES = _opcodes("while conditional")

RESIZES = _opcodes("ResizeNearest ResizeNearestGrad ResizeBilinear ResizeBilinearGrad")

# These are never fused: their operands and results are all stored, and they need nothing more.
UNFUSED = (
    IN_PLACE
    | WITH_BODIES
    | WINDOWS
    | RESIZES
    | _opcodes(
        "opt-barrier gather topk TopK all-gather reduce-scatter all-to-all collective-permute "
        "collective-broadcast xla_magics_gather after-all get-dimension-size set-dimension-size"
    )
)

KNOWN = VIEWS | FUSIBLE | FUSING | UNFUSED | {"parameter", "part"}
