"""Helpers that any process may use: figures, child processes, hardware, versions and patching.

This is the bottom layer. It imports nothing of ours but `errors`.
"""
