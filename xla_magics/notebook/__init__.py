"""The kernel: the extension, its session and its magics."""
