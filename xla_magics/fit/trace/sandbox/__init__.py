"""Keeps a traced cell from changing the user's files.

The overlay diverts, and the guard refuses. An audit hook can forbid a write but cannot change its
path, so `overlay.py` wraps Python's file functions to send writes to a scratch folder. That is only
a convenience, and safety does not depend on its list of functions: `guard.py` refuses what the
overlay misses, and `landlock.py` has Linux refuse it for native code too.
"""
