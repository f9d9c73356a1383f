"""The kernel's side of `%%tpu_fit`: have a cell traced and compiled, and search for what fits."""
