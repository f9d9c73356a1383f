"""Start, feed, watch and stop the processes that hold the cores."""
