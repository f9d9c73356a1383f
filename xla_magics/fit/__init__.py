"""`%%tpu_fit`: trace a cell without running it, size its graphs, and search for what fits.

`run.py` is the way in. It gives a `Request` to a `Judge`, which has each setting of the cell traced
in a scratch process (`trace/`) and its graphs sized (`hlo/`). The answer is a `FitResult`, which
`views/` displays. The files directly in this folder import no torch_xla.
"""
