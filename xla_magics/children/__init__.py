"""The mains of the child processes. The kernel runs none of this."""
