"""Every core's bytes to every core, through files: the device carries a MiB in about a second."""

import os
import time
from pathlib import Path

_POLL_SECONDS = 0.002


def exchange(folder: str, name: str, rank: int, ranks: int, payload: bytes) -> list[bytes]:
    """A link for each reader: it appears whole, and the file goes when the last has read it."""
    draft = Path(folder, f"{name} from {rank}")
    try:
        draft.write_bytes(payload)
        for reader in range(ranks):
            os.link(draft, f"{draft} to {reader}")
    finally:
        draft.unlink(missing_ok=True)
    payloads = []
    for letter in (Path(folder, f"{name} from {writer} to {rank}") for writer in range(ranks)):
        while not letter.exists():
            time.sleep(_POLL_SECONDS)
        payloads.append(letter.read_bytes())
        letter.unlink()
    return payloads
