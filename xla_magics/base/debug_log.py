"""The log of errors that we suppress. `XLA_MAGICS_DEBUG=1` prints it on stderr."""

import logging
import os
from types import TracebackType

logger = logging.getLogger("xla_magics")
if os.environ.get("XLA_MAGICS_DEBUG") == "1":
    logger.setLevel(logging.DEBUG)
    logger.addHandler(logging.StreamHandler())
    logger.propagate = False
else:
    logger.setLevel(logging.WARNING)  # a notebook that debugs its own code should not hear ours


def log_suppressed(doing: str, error: BaseException | None = None) -> None:
    """Log a dropped error, by default the one being handled, and what we were doing."""
    logger.debug("xla_magics ignored an error while %s", doing, exc_info=error or True)


class Suppressed:
    """A `contextlib.suppress` that writes the error, and what we were doing, to the debug log."""

    def __init__(self, *errors: type[BaseException], doing: str) -> None:
        self._errors = errors
        self._doing = doing

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        if not isinstance(error, self._errors):
            return False
        log_suppressed(self._doing)
        return True
