"""Flags in, one call, one display."""
