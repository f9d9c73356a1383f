"""The exceptions that users see."""


class XlaMagicsError(Exception):
    """A failure that its message explains in full, so IPython shows it with no traceback.

    `interrupted` tells whether the stop button caused it.
    """

    def __init__(self, *args: object, interrupted: bool = False) -> None:
        super().__init__(*args)
        self.interrupted = interrupted

    def _render_traceback_(self) -> list[str]:
        """Return the lines that IPython prints in place of a traceback."""
        return [f"{type(self).__name__}: {self}"]
