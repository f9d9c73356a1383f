"""The kernel's record of one name whose value on the cores is not the notebook's."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from xla_magics.sharing.changes.heap import Node
from xla_magics.sharing.changes.offers import Links
from xla_magics.sharing.kernel import notes
from xla_magics.sharing.values.pickling import digest_of
from xla_magics.sharing.values.placeholders import UNBOUND, Placeholder


@dataclass
class OwnedName:
    """A name that the cores assigned, or that the notebook has a detached copy of."""

    binding: Any  # the notebook's value, which a placeholder may hide
    placeholder: Placeholder | None = None
    digest: bytes | None = None  # of a copy, to notice an edit which cannot reach the cores
    source: str | None = None  # of the cell that assigned it
    uses: frozenset[str] = frozenset()  # the globals that the code of that cell reads
    links: Links = field(default_factory=Links)
    spare: Node | None = None  # the box of the cores' value, if the notebook has that too
    held_back: str | None = None  # why it must not come home by itself
    is_copy: bool = False  # the notebook has a detached copy, as from `%tpu_pull`
    is_behind: bool = False  # the cores have assigned or changed theirs since
    is_trained: bool = False
    is_independent: bool = False  # the cell that assigned it ran with `--independent`
    is_lost: bool = False  # the cores that had it are gone
    is_rewound: bool = False  # it came home, and the cores start from the notebook's own again

    @property
    def is_hidden(self) -> bool:
        """Whether a placeholder hides the notebook's value."""
        return self.placeholder is not None

    def notes_before_a_run(self, name: str, is_guess: bool, is_assigned: bool) -> Iterator[str]:
        """Yields what to tell the user about a run that reads the name, and may assign it too."""
        described = f"trained `{name}`" if self.is_trained else f"`{name}`"
        lost = f"The cores' {described} was lost when they restarted"
        if not self.is_lost:
            if self.digest:
                digest = digest_of(self.binding)
                if digest != self.digest:
                    self.digest = digest  # say it once for each edit
                    yield notes.conflict([name])
        elif self.spare or self.is_rewound or is_guess:
            return
        elif self.binding is UNBOUND:
            if not is_assigned:
                yield f"{lost}. Run the cell that makes it again."
        elif self.is_copy:
            yield f"{lost}: this run gets the copy that was brought back earlier."
        elif self.is_trained:
            yield f"{lost}: this run gets the notebook's copy, without that training."
        elif self.is_hidden and not is_assigned:
            yield f"{lost}: this run gets the notebook's earlier value."
