"""The objects that the kernel and the cores share, and how their changes travel.

The notebook and each core are separate processes, each with its own copy of the user's objects.
This package makes those copies act as one. The rule is: a change that is equal on all cores comes
home to the notebook, and any other change cannot be read there by mistake.

The model:

- A *side* is the notebook, or one core. Each side keeps a *heap* (`changes.heap.Heap`), which lists
  every mutable object that it shares.
- Each object in a heap has a *key*, a number that is the same on all sides.
- An object's *kind* (`values.kinds.Kind`) reads it as labelled *fields*, such as its attributes or
  a dict's entries, and writes fields back in place. So whatever holds the object sees the change.
- For each field, a side remembers a *mark* of the value that the sides last agreed on: the key of a
  shared object, or else a digest. A change is a new mark, however the object is held and however it
  was written.
- A *box* is a list of one item, the value of a name. It gives that value a key even if it is
  immutable.
- A field is *stale* in the notebook when the cores have changed it and the change has not come
  home.

The boundary: the user's names and the user's own modules are shared. Installed libraries are never
mirrored or searched, because each hides its state in another place. All that reaches a library is
the `%%tpu_setup` cell, which each side runs for itself (`kernel.setup`), and two short lists
(`values.settings` and `values.switches`).

The subpackages:

- `values` knows single objects: which have an identity, their fields, and how they are pickled.
- `changes` is what both sides do: keep a heap, find its changes, and pack or apply them.
- `kernel` decides what to send before a run, what comes home after it, and what is stale.
- `core` applies what the notebook sends, and offers its own changes.

Which names and parts a piece of code uses is read by `xla_magics.source`.
"""
