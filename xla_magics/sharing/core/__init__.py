"""A core's side of sharing: it takes the notebook's objects, and offers its changes.

- `core_heap` applies a parcel before a run, and lets go of what the cell no longer holds.
- `outgoing_changes` offers the core's changes as digests, and packs those that the kernel accepts.
- `hooks` decides which hooks stay on the core.
- `own_names` tells what the names that only the core has lead to.
"""
