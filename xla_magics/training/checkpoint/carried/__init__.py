"""Finds what a loop carries from one pass to the next, and puts it back after a resume."""
