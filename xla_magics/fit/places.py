"""Tell the user's code from that of libraries."""

import functools
import os
import sysconfig

_OURS = os.path.dirname(os.path.dirname(__file__))


@functools.cache
def is_users_file(name: str) -> bool:
    installed = "site-packages" in name or "dist-packages" in name
    generated = name.startswith(("<frozen", "<string", "<eval_with_key"))
    return not (installed or generated or name.startswith((_OURS, sysconfig.get_path("stdlib"))))
