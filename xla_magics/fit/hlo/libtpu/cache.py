"""The compiler's answers, on disk. Whatever goes wrong here is only a miss."""

import contextlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import platformdirs
import xxhash


class Cache:
    def __init__(self) -> None:
        root = os.environ.get("XLA_MAGICS_CACHE") or platformdirs.user_cache_dir("xla_magics")
        self._folder = Path(root) / "fit"

    def get(self, key: str) -> dict[str, Any] | None:
        try:
            checksum, _, body = (self._folder / key).read_bytes().partition(b"\n")
        except OSError:
            return None
        return json.loads(body) if checksum == _checksum(key, body) else None

    def put(self, key: str, answer: dict[str, Any]) -> None:
        body = json.dumps(answer).encode()
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as file:
                file.write(_checksum(key, body) + b"\n" + body)
            os.replace(file.name, self._folder / key)  # atomic, so kernels can share the folder


def _checksum(key: str, body: bytes) -> bytes:
    return xxhash.xxh3_64_hexdigest(key.encode() + body).encode()
