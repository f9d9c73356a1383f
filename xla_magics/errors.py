"""The exceptions that users see."""


class XlaMagicsError(Exception):
    """A failure whose message says all there is to say: IPython shows none of our frames."""

    def __init__(self, *args: object, interrupted: bool = False) -> None:
        super().__init__(*args)
        self.interrupted = interrupted  # by the stop button

    def _render_traceback_(self) -> list[str]:
        return [f"{type(self).__name__}: {self}"]
