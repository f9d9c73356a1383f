"""The changes that cure an error, their code, and `explain`, which joins them to a cause."""
