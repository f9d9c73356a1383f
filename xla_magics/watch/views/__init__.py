"""The watch as charts, gauges and a live display."""
