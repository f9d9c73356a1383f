"""Traces a cell in the scratch process, without running its steps.

`scratch.py` is that process's main. It builds a `Recorder`, which installs the other parts. They
change torch and torch_xla for good, so the kernel never imports this package.
"""
