"""One `%%tpu_step`. Start at `run.py`, which names its phases in order.

Two kinds of step need no cores: `in_kernel.py` runs a cell under `--cores 0`, and `skipping.py`
skips one whose budget has already run out.
"""
