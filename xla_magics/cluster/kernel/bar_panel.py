"""Shows the cores' progress bars in the notebook."""

import uuid

from IPython.display import publish_display_data


class BarPanel:
    """The progress bars that are running, a line each, in one display that is updated in place."""

    def __init__(self) -> None:
        self._bars: dict[tuple[int, object], str] = {}  # by rank, and then as they began
        self._shown = ""
        self._id = ""

    def set(self, rank: int, key: object, text: str | None) -> None:
        """Sets the text of one bar. None removes the bar."""
        if text is None:
            self._bars.pop((rank, key), None)
        else:
            self._bars[rank, key] = text

    @property
    def lines(self) -> list[str]:
        return [self._bars[place] for place in sorted(self._bars, key=lambda place: place[0])]

    def show(self) -> None:
        """Updates the display. Once all bars have closed, the next gets a new one further down."""
        text = "\n".join(self.lines)
        if text == self._shown:
            return
        is_update = bool(self._shown)
        if not is_update:
            self._id = uuid.uuid4().hex
        self._shown = text
        data = {"text/plain": text} if text else {}
        publish_display_data(data, transient={"display_id": self._id}, update=is_update)

    def forget_display(self) -> None:
        """Makes the next `show` start a new display, since the cell's output was cleared."""
        self._shown = ""

    def take_all(self) -> list[str]:
        """Removes all the bars, and returns their lines."""
        lines, self._bars = self.lines, {}
        return lines
