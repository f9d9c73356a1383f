"""The code of the launcher and the core processes. The kernel never imports it."""
