"""The kernel's side of sharing: what it sends, what comes home, and what is stale."""
