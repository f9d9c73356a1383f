"""The objects that the kernel and the cores share, and how their changes travel."""
