"""The TPU compiler's second opinion on a graph. Nothing else needs libtpu."""
