"""Finds what a loop carries from one pass to the next, and puts it back after a resume.

What a loop carries is observed, not declared. Its bytecode tells which variables it reads before it
assigns them (variables.py). A baseline marks all that those hold, by weak references so that it
fills no device (baseline.py), and a save stores the differences by path (encoding.py). A second
baseline at each pass serves a resume in mid-epoch, whose first lines run again (state.py).
"""
