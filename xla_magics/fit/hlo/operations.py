"""What each kind of operation does to memory. One that is in no set here has no rule."""


def _named(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Layout assignment makes these a new reading of their operand's bytes.
VIEWS = _named("reshape transpose bitcast copy Sharding after-barrier")

# They only choose among their operands' values, so rounding before or after is the same
# (XLA's float_support.cc).
MOVES = _named(
    "broadcast slice dynamic-slice dynamic-update-slice concatenate pad reverse select maximum "
    "minimum clamp abs"
)

# Each element of the result can be computed alone, inside whatever reads it.
FUSIBLE = MOVES | _named(
    "constant iota replica-id partition-id convert bitcast-convert reduce-precision add subtract "
    "multiply divide remainder power negate sign floor ceil round-nearest-afz round-nearest-even "
    "exponential exponential-minus-one log log-plus-one logistic sqrt rsqrt cbrt erf sine cosine "
    "tan tanh atan2 compare is-finite and or xor not shift-left shift-right-logical "
    "shift-right-arithmetic count-leading-zeros popcnt real imag complex map normalize"
)

MATRIX_PRODUCTS = _named("dot convolution")
RANDOM = _named("rng rng-bit-generator")
WINDOWS = _named("reduce-window select-and-scatter")

# Each runs once, and computes its fusible operands as it reads them.
FUSING = MATRIX_PRODUCTS | RANDOM | {"reduce"}

# A rehearsal's collectives are custom calls.
ALL_REDUCES = _named("all-reduce xla_magics_reduce")

# These write over an operand that nothing else needs.
IN_PLACE = ALL_REDUCES | _named("while scatter sort")

WITH_BODIES = _named("while conditional")

RESIZES = _named("ResizeNearest ResizeNearestGrad ResizeBilinear ResizeBilinearGrad")

# Their operands and results are whole in memory, and they need no more.
UNFUSED = (
    IN_PLACE
    | WITH_BODIES
    | WINDOWS
    | RESIZES
    | _named(
        "opt-barrier gather topk TopK all-gather reduce-scatter all-to-all collective-permute "
        "collective-broadcast xla_magics_gather after-all get-dimension-size set-dimension-size"
    )
)

KNOWN = VIEWS | FUSIBLE | FUSING | UNFUSED | {"parameter", "part"}
