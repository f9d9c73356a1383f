"""The reading and rewriting of a magic's line, as the user typed it.

IPython expands `$name` and `{expression}` before it parses a line, so the text does not tell which
flags are set: ask the parsed `RunFlags` for that. The text serves only to suggest a new line that
keeps the user's own spelling.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from xla_magics.base.flags import RunFlags

_MAGIC = "%%tpu_step"
_FLAGS_WITH_A_VALUE = ("--cores", "--accumulate")
_QUOTED_OR_COMMENT = re.compile(r"""(?<!\w)(?P<quoted>"[^"]*"|'[^']*')|(?<!\S)#.*""")


def without_comment(line: str) -> str:
    """Return a line without its comment. A `#` in quotes or inside a word starts none."""
    return _QUOTED_OR_COMMENT.sub(lambda found: found["quoted"] or "", line)


@dataclass(frozen=True)
class StepLine:
    """A `%%tpu_step` line that the magic has accepted. `str` gives the whole line, to paste.

    Only the flags of `RunFlags` can be edited. A variable that follows such a flag is taken to
    hold its value and nothing more; any other variable may hold any number of flags.
    """

    words: tuple[str, ...] = ()  # after the magic's name, with their quotes and variables

    @classmethod
    def parse(cls, line: str | None) -> "StepLine":
        """Read a line, with or without the magic's name. Its comment is dropped."""
        flags = without_comment(line or "").strip().removeprefix(_MAGIC)
        return cls(_split_words(flags))

    def __str__(self) -> str:
        return " ".join((_MAGIC, *self.words))

    def with_flag(self, flag: str, value: int | None = None, *, first: bool = False) -> "StepLine":
        """Return the line with this flag in place of any earlier use of it.

        The flag goes last, where it also overrides one that a variable holds. With `first` it goes
        to the front, unless the line has a variable.
        """
        others = self.without_flag(flag).words
        added = (flag,) if value is None else (flag, str(value))
        if first and not any(_has_variable(word) for word in others):
            return StepLine((*added, *others))
        return StepLine((*others, *added))

    def without_flag(self, flag: str) -> "StepLine":
        """Return the line without any typed use of this flag. One in a variable stays."""
        kept = []
        words = iter(self.words)
        for word in words:
            if not _is_flag(word, flag):
                kept.append(word)
            elif flag in _FLAGS_WITH_A_VALUE and "=" not in word:
                next(words, None)  # the flag's value goes with it
        return StepLine(tuple(kept))

    def with_run_flags(
        self, old: RunFlags, new: RunFlags, expand: Callable[[str], str]
    ) -> "StepLine":
        """Return this line, which was parsed as `old`, changed so that it is parsed as `new`.

        A flag that is the same in both stays as it was typed. `expand` gives a word with its
        variables filled in. It is called only to take a flag out, since a variable may hold it.
        """
        before, after = _written_flags(old), _written_flags(new)
        line = self
        for flag in before:
            if flag in after:
                continue
            line = line._with_flag_spelled_out(flag, expand)
            if not line._has_flag(flag):
                # A variable that is gone held the flag, so no variable on this line can be kept.
                return StepLine().with_run_flags(RunFlags(), new, expand)
            line = line.without_flag(flag)
        for flag, value in after.items():
            if flag not in before or before[flag] != value:
                line = line.with_flag(flag, value)
        return line

    def _has_flag(self, flag: str) -> bool:
        return any(_is_flag(word, flag) for word in self.words)

    def _with_flag_spelled_out(self, flag: str, expand: Callable[[str], str]) -> "StepLine":
        """Return the line with each variable that holds this flag replaced by its contents."""
        words: list[str] = []
        for word in self.words:
            contents = _split_words(expand(word)) if _has_variable(word) else ()
            if any(_is_flag(each, flag) for each in contents):
                words += contents
            else:
                words.append(word)
        return StepLine(tuple(words))


def _written_flags(flags: RunFlags) -> dict[str, int | None]:
    """Return the flags that a line needs for these settings, each with its value if it has one."""
    written: dict[str, int | None] = {}
    if flags.cores is not None:
        written["--cores"] = flags.cores
    if flags.spmd:
        written["--spmd"] = None
    if flags.independent:
        written["--independent"] = None
    if flags.accumulate > 1:
        written["--accumulate"] = flags.accumulate
    if flags.bf16:
        written["--bf16"] = None
    return written


def _is_flag(word: str, flag: str) -> bool:
    """Whether a word is this flag: in full or abbreviated, alone or as `--flag=value`.

    Any prefix counts, since argparse has already refused a line with one that is ambiguous.
    """
    name = word.partition("=")[0]
    return len(name) > len("--") and flag.startswith(name)


def _has_variable(word: str) -> bool:
    return "$" in word or "{" in word


def _split_words(text: str) -> tuple[str, ...]:
    """Split a line at its spaces, except for those in an `{expression}` or in a quoted word.

    shlex would split `{cfg.n * 2}`. As in IPython, a quote counts only at the start of a word.
    """
    words = [""]
    open_quote = None
    open_braces = 0
    for character in text:
        if character.isspace() and not open_braces and not open_quote:
            words.append("")
            continue
        starts_word = not words[-1]
        words[-1] += character
        if character == "{":
            open_braces += 1
        elif character == "}" and open_braces:
            open_braces -= 1
        elif character in "'\"" and starts_word:
            open_quote = character
        elif character == open_quote and not open_braces:
            open_quote = None
            words.append("")
    return tuple(word for word in words if word)
