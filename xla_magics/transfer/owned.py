"""The notebook's record of a name that is the cores'."""

from dataclasses import dataclass
from typing import Any

from xla_magics.transfer.heap import Node
from xla_magics.transfer.pickling import Pickler
from xla_magics.transfer.sorting import ATOMS, is_code

UNBOUND: Any = object()


@dataclass
class Owned:
    """A name that the cores assigned, or that the notebook has a detached copy of."""

    binding: Any  # what it means in the notebook
    digest: bytes | None = None  # of that, to notice an edit which cannot reach the cores
    source: str | None = None  # of the cell that assigned it
    uses: frozenset[str] = frozenset()  # the globals that its code reads
    spare: Node | None = None  # the box of the cores' value, if the notebook has that too
    is_copy: bool = False
    is_behind: bool = False  # the cores have assigned or trained theirs since
    is_trained: bool = False
    is_lost: bool = False


def digest_of(value: Any) -> bytes | None:
    """None for what cannot be edited, or cannot be read."""
    if value is UNBOUND or type(value) in ATOMS or is_code(value):
        return None
    try:
        return Pickler(_by_identity, share_buffers=True).digest(value)
    except Exception:
        return None


def _by_identity(code: Any) -> int | None:
    return id(code) if getattr(code, "__module__", None) == "__main__" else None
