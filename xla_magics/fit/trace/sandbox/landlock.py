"""Have the Linux kernel refuse this thread's writes, and those of all that it starts."""

import ctypes
import os
import struct
from collections.abc import Iterable

from xla_magics.base.debug_log import Suppressed, logger

# From linux/landlock.h and linux/prctl.h: the system calls, and their arguments.
_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446
_GET_VERSION = 1
_PATH_BENEATH = 1
_NO_NEW_PRIVILEGES = 38

# The rights that a ruleset can withhold.
_WRITE = 1 << 1
_REMOVE_AND_MAKE = 0b111111111 << 4  # two rights to remove, and one to make each kind of file
_REFER = 1 << 13  # to link or move a file into another folder; from Landlock's version 2
_TRUNCATE = 1 << 14  # from version 3


def allow_writes_only_in(folders: Iterable[str]) -> None:
    """Forbid, for good, all writes outside these folders. Without Landlock it does nothing."""
    libc = ctypes.CDLL(None)
    version = libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), _GET_VERSION)
    if version < 1:
        logger.debug("xla_magics found no Landlock, so only Python code is kept from writing")
        return
    rights = _WRITE | _REMOVE_AND_MAKE
    if version >= 2:
        rights |= _REFER
    if version >= 3:
        rights |= _TRUNCATE
    attributes = struct.pack("=Q", rights)
    ruleset = libc.syscall(_CREATE_RULESET, attributes, ctypes.c_size_t(len(attributes)), 0)
    for folder in folders:
        with Suppressed(OSError, doing=f"allowing a trace to write in {folder}"):
            descriptor = os.open(folder, os.O_PATH)
            rule = struct.pack("=Qi", rights, descriptor)
            libc.syscall(_ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
            os.close(descriptor)
    libc.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0)  # Landlock requires it
    libc.syscall(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
