"""Single values: which have an identity, how their fields are read, and how they are pickled."""
