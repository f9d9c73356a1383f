"""`%%tpu_fit`: have a cell traced and sized, and search for what fits."""
