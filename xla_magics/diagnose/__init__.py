"""An error message and run facts in, a diagnosis out. Needs only the standard library."""

from xla_magics.diagnose.diagnosis import explain, revise
from xla_magics.diagnose.facts import CompiledCandidate, RunFacts
from xla_magics.diagnose.model import Advice, Allocation, Diagnosis
from xla_magics.diagnose.source import MAX_BYTES, UnreadableInput

__all__ = [
    "MAX_BYTES",
    "Advice",
    "Allocation",
    "CompiledCandidate",
    "Diagnosis",
    "RunFacts",
    "UnreadableInput",
    "explain",
    "revise",
]
