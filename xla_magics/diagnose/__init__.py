"""From an error message to its cause. It needs only the standard library."""
