"""A graph's memory and time on a TPU, worked out from its HLO with no torch."""
