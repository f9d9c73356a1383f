"""Asks the TPU's own compiler, libtpu, for a second opinion on a graph's memory.

The rest of a fit works without libtpu.
"""
