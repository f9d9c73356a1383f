"""The kernel's side of sharing: what it sends, what comes home, and what is stale.

`shared_state.SharedState` is the way in. It builds on `ownership` and `owned_name`, which know
whose each name is, and on `kernel_heap`, which has the objects.

- Before a step, `sending` packs what the cores lack, and `notes` words what the user should know.
- After a step, `kernel_heap` takes in the changes that are equal on all cores. The rest is stale. A
  name that the step assigned stays on the cores until it is read, behind a placeholder.
- Before an ordinary cell, `ordinary_reads` finds what it reads, `bring_home` fetches that, and
  `stale` judges the rest. The placeholders catch any read that those have missed.
- `assignments` notices the notebook's assignments, and `unset` keeps the names that a budget has
  kept a step from assigning.
- `setup` runs the `%%tpu_setup` cell on each side, and `library_statements` finds the statements
  that belong in it.
- `snapshot` sends a cell's objects to a fit's scratch process.

A step scans only what its names reach. A library may hold a function of the user's that no name
leads to, so there are two more scans. The next step scans the small objects that ordinary code has
had, and the large ones that a function on the cores reads. And the next ordinary read has the cores
scan what their last run did not reach.
"""
