"""Keeps a traced cell from changing the user's files."""
