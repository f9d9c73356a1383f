"""The processes that run a cell: `kernel` drives them, `worker` runs in them."""
