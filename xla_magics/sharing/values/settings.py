"""The notebook's process-wide settings, which a cell on the cores expects to find."""

import logging
import os
import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from wrapt import register_post_import_hook

from xla_magics.sharing.values import switches

# The runtime reads these once, or sets them for each core: they never follow the notebook.
_RUNTIME_PREFIXES = ("XLA_", "LIBTPU_", "TPU_", "PJRT_", "CLOUD_TPU_", "CPU_NUM_", "GLOO_")
_KERNEL_ONLY = ("MPLBACKEND", "JPY_PARENT_PID")
_PLAIN_HANDLERS = (logging.StreamHandler, logging.FileHandler)


@dataclass(frozen=True)
class _Handler:
    """A logging handler as plain data, from which a core builds its own."""

    level: int
    format: str | None
    date_format: str | None
    style: Any
    path: str | None

    @classmethod
    def describe(cls, handler: logging.Handler) -> "_Handler":
        formatter = handler.formatter or logging.Formatter()
        styles = {logging.StrFormatStyle: "{", logging.StringTemplateStyle: "$"}
        style = styles.get(type(formatter._style), "%")
        path = getattr(handler, "baseFilename", None)
        if path and (stream := getattr(handler, "stream", None)) and not stream.closed:
            _append_from_now_on(stream)
        return cls(handler.level, formatter._fmt, formatter.datefmt, style, path)

    def build(self) -> logging.Handler:
        handler = (
            logging.FileHandler(self.path, delay=True) if self.path else logging.StreamHandler()
        )
        handler.setLevel(self.level)
        handler.setFormatter(
            logging.Formatter(self.format, self.date_format, self.style, validate=False)
        )
        return handler


@dataclass(frozen=True)
class _Logger:
    """A logger's settings as plain data."""

    level: int
    propagate: bool
    handlers: tuple[_Handler, ...] | None  # None for a library's logger, which sets up its own

    def apply(self, logger: logging.Logger) -> None:
        logger.setLevel(self.level)
        if self.handlers is None:  # it may set a level of its own when it is imported
            package = logger.name.partition(".")[0]
            register_post_import_hook(lambda _: logger.setLevel(self.level), package)
        else:
            logger.propagate = self.propagate
            for old in logger.handlers:
                old.close()
            logger.handlers = [handler.build() for handler in self.handlers]


@dataclass(frozen=True)
class Settings:
    """A process's directory, paths, arguments, environment, logging, warnings and switches."""

    directory: str
    path: tuple[str, ...]
    arguments: tuple[str, ...]
    environment: dict[str, str]
    loggers: dict[str, _Logger]
    warning_filters: tuple[Any, ...]
    switches: switches.Switches

    @classmethod
    def capture(cls) -> "Settings":
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(_RUNTIME_PREFIXES) and name not in _KERNEL_ONLY
        }
        # A rule's third part is its category. A library's would import that library on the cores.
        filters = tuple(rule for rule in warnings.filters if rule[2].__module__ == "builtins")
        return cls(
            directory=os.getcwd(),
            path=tuple(map(str, sys.path)),
            arguments=_arguments(),
            environment=environment,
            loggers=_loggers(),
            warning_filters=filters,
            switches=switches.read(),
        )

    def apply(self, previous: "Settings | None") -> None:
        """Apply only what has changed since `previous`, so that a cell's own changes last."""
        if previous is None or self.directory != previous.directory:
            os.chdir(self.directory)
        if previous is None or self.path != previous.path:
            sys.path[:] = self.path
        if previous is None or self.arguments != previous.arguments:
            sys.argv[1:] = self.arguments
        switches.write(self.switches)
        before: Mapping[str, str] = previous.environment if previous else {}
        for name in before.keys() - self.environment.keys():
            os.environ.pop(name, None)
        os.environ.update(dict(self.environment.items() - before.items()))
        for name, logger in self.loggers.items():
            if previous is None or previous.loggers.get(name) != logger:
                logger.apply(logging.getLogger(name))
        if previous is None or self.warning_filters != previous.warning_filters:
            warnings.resetwarnings()
            warnings.filters[:] = self.warning_filters  # type: ignore[index]


def _arguments() -> tuple[str, ...]:
    """Returns the arguments that the notebook has put in `sys.argv` for a script's `argparse`.

    The kernel's own are left out, since they would make that fail.
    """
    given = sys.argv[1:]
    return () if given == sys.orig_argv[-len(given) :] else tuple(map(str, given))


def _loggers() -> dict[str, _Logger]:
    """Returns the settings of each logger that has a level or a handler, by its name."""
    found = {}
    for name, logger in [("", logging.root), *logging.root.manager.loggerDict.items()]:
        if isinstance(logger, logging.Logger) and (logger.level or logger.handlers):
            plain = [h for h in logger.handlers if isinstance(h, _PLAIN_HANDLERS)]
            is_library = name != "__main__" and name.partition(".")[0] in sys.modules
            handlers = None if is_library else tuple(map(_Handler.describe, plain))
            found[name] = _Logger(logger.level, logger.propagate, handlers)
    return found


def _append_from_now_on(stream: Any) -> None:
    """Make every write to an open log file go to its end.

    Opened with mode "w", the notebook's log would overwrite the cores' lines.
    """
    import fcntl  # Windows has none, and can still explain an error

    fcntl.fcntl(stream, fcntl.F_SETFL, os.O_APPEND)
