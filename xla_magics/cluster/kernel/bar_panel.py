"""The progress bars that are running, a line each, in one display that moves."""

import uuid

from IPython.display import publish_display_data


class BarPanel:
    def __init__(self) -> None:
        self._bars: dict[tuple[int, object], str] = {}  # by rank, and then as they began
        self._shown, self._id = "", ""

    def set(self, rank: int, key: object, text: str | None) -> None:
        if text is None:
            self._bars.pop((rank, key), None)
        else:
            self._bars[rank, key] = text

    @property
    def lines(self) -> list[str]:
        return [self._bars[place] for place in sorted(self._bars, key=lambda place: place[0])]

    def show(self) -> None:
        """After the last bar has closed, the next gets a new display, below what was printed."""
        if (text := "\n".join(self.lines)) == self._shown:
            return
        is_update = bool(self._shown)
        self._id, self._shown = self._id if is_update else uuid.uuid4().hex, text
        data = {"text/plain": text} if text else {}
        publish_display_data(data, transient={"display_id": self._id}, update=is_update)

    def forget_display(self) -> None:
        self._shown = ""

    def take_all(self) -> list[str]:
        lines, self._bars = self.lines, {}
        return lines
