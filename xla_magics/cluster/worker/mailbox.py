"""Passes every core's bytes to every core through files.

The device would carry a MiB in about a second, and a core that waits there cannot be stopped.
"""

import os
import time
from pathlib import Path

_POLL_SECONDS = 0.002


def exchange(folder: str, name: str, rank: int, ranks: int, payload: bytes) -> list[bytes]:
    """Return every rank's payload. `name` must be the same on all, and new for each exchange.

    Each reader gets a hard link, so the file appears whole, and goes when the last has read it.
    """
    draft = Path(folder, f"{name} from {rank}")
    try:
        draft.write_bytes(payload)
        for reader in range(ranks):
            os.link(draft, f"{draft} to {reader}")
    finally:
        draft.unlink(missing_ok=True)
    payloads = []
    for writer in range(ranks):
        link = Path(folder, f"{name} from {writer} to {rank}")
        while not link.exists():
            time.sleep(_POLL_SECONDS)
        payloads.append(link.read_bytes())
        link.unlink()
    return payloads
