"""`--accumulate N`: one update for every N batches of an unchanged loop."""
