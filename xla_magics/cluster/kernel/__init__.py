"""The kernel's handle on the cores: it starts, feeds, watches and stops them."""
