"""What we know about other libraries: one file for each, behind `registry`."""
