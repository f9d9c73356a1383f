"""Keeps the compiler's answers on disk. Whatever goes wrong here only counts as a miss."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import platformdirs
import xxhash

from xla_magics.base.debug_log import Suppressed


class Cache:
    """A folder with a file for each answer: a line with a checksum, and then JSON."""

    def __init__(self) -> None:
        root = os.environ.get("XLA_MAGICS_CACHE") or platformdirs.user_cache_dir("xla_magics")
        self._folder = Path(root) / "fit"

    def get(self, key: str) -> dict[str, Any] | None:
        """Return the answer under a key, or None if it is missing or damaged."""
        try:
            checksum, _, body = (self._folder / key).read_bytes().partition(b"\n")
        except OSError:
            return None
        return json.loads(body) if checksum == _checksum(key, body) else None

    def put(self, key: str, answer: dict[str, Any]) -> None:
        """Save an answer under a key, if the folder can be written."""
        body = json.dumps(answer).encode()
        with Suppressed(OSError, doing="saving the compiler's answer in its cache"):
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as file:
                file.write(_checksum(key, body) + b"\n" + body)
            os.replace(file.name, self._folder / key)  # atomic, so kernels can share the folder


def _checksum(key: str, body: bytes) -> bytes:
    return xxhash.xxh3_64_hexdigest(key.encode() + body).encode()
