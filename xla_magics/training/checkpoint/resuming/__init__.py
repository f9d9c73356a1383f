"""Makes a resumed run the one that the user meant, or finds out why it cannot be.

An edit is found by a three-way comparison: of what the cell gave when the run began, what it gives
in this run, and what was saved. A setting that only the user has changed gets the user's value, and
one that only the loop has changed gets the saved one. A number that both have changed is refused.
resumption.py directs the work.
"""
