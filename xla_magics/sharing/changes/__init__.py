"""What both sides do: key the shared objects, find their changes, and pack or apply those.

- `heap` keeps the objects under their keys, and `change_scan` finds what has changed in them.
- `following` finds the names that a cell may read.
- `shipment` is a change as it travels. `packing` makes one, and `unpacking` applies it.
- `offers` compares the cores' changes, and `inventory` describes their names.
"""
