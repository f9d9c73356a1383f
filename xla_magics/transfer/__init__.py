"""How names and values travel between the notebook and the cores."""
