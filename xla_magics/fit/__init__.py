"""Capture a cell's step without running it, compile it for a TPU, and search for what fits."""
