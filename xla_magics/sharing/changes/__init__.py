"""What both sides do: key the shared objects, find their changes, and pack or apply those."""
