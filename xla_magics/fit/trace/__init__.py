"""Traces a cell without running its steps. It changes torch and torch_xla for good."""
