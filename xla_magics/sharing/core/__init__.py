"""A core's side of sharing: it takes the notebook's objects, and offers its changes."""
