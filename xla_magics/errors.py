"""The exceptions that users see."""


class XlaMagicsError(Exception):
    """A failure whose message says all there is to say: IPython shows none of our frames."""

    def _render_traceback_(self) -> list[str]:
        return [f"{type(self).__name__}: {self}"]
