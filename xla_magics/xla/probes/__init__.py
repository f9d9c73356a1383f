"""What a core counts about a run, at a few microseconds a step."""
