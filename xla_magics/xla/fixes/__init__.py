"""Patches that make torch's features work on an XLA device as they do on a GPU."""
