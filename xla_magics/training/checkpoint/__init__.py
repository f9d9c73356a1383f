"""`xla_magics.Checkpoint`: saving a loop, and resuming it as if it had never stopped."""
