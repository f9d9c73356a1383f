"""`xla_magics.Checkpoint`, which saves a loop and resumes it as if it had never stopped.

checkpoint.py runs the loop and decides when to save. saver.py, states.py and store.py write and
read the parts that the user lists. resumable_pass.py and randomness.py give the same batches and
random numbers again. carried/ finds the loop's other variables, and resuming/ compares the cell
with the one that was saved.
"""
