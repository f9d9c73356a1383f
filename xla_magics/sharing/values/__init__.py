"""Single values: which have an identity, how their fields are read, and how they are pickled.

- `identity` gives each mutable object its kind, and `kinds` reads and writes its fields.
- `arrays` handles the elements of tensors and arrays, which travel in the shared memory of
  `buffers`. `memmaps` and `empty_weights` are the two cases in which no elements travel.
- `members` and `overlaps` keep an identity that has no key: that of the objects inside a long list,
  and that of arrays which share memory.
- `pickling` copies everything else, and `reductions` supplies what plain pickle would lose.
- `paths` finds the part of a value that a piece of code uses.
- `placeholders` stand in the notebook for values that only the cores have.
- `settings`, `switches` and `random_state` are the process-wide state that the sides pass on.
"""
