"""What every process may use: figures, processes, hardware and patches."""
