"""Cut the text of one pipe into whole lines, and keep what is unfinished: a part of a line, or progress bars."""

LONGEST_LINE = 10_000  # characters


def is_redrawn(line: str) -> bool:
    return "\r" in line.rstrip("\r")


def last_drawn(line: str) -> str:
    """A carriage return starts the line again."""
    return line.rstrip("\r").rpartition("\r")[2]


class Lines:
    def __init__(self, limited: bool) -> None:
        self._limited = limited
        self._pieces: list[str] = []  # of the unfinished line; to join them each time would take quadratic time
        self._length = 0
        self._row = 0  # nested bars have a row each
        self._bars: dict[int, str] = {}  # by row

    def add(self, text: str) -> list[str]:
        """Returns the lines that this text finishes."""
        *finished, rest = text.split("\n")
        if finished:
            finished[0] = self.take_unfinished() + finished[0]
            self._bars.clear()
        is_bar = "\r" in rest or self._row in self._bars
        if "\r" in rest:
            rest = self.take_unfinished() + rest
            last_start = rest.rfind("\r", 0, -1)
            rest = rest[max(last_start, 0) :]
        if rest and not (self._limited and self._length > LONGEST_LINE):
            self._pieces.append(rest)
            self._length += len(rest)
        if is_bar:
            self._bars[self._row] = last_drawn("".join(self._pieces[:20]))
        return finished

    def move(self, rows: int) -> None:
        """Go down to an inner bar, or back up."""
        self._bars[self._row] = last_drawn(self.take_unfinished())
        self._row += rows
        if self._bars.get(self._row):
            self.add(f"\r{self._bars[self._row]}")

    def bars(self) -> list[str]:
        return [bar.strip() for _, bar in sorted(self._bars.items()) if bar.strip()]

    def take_unfinished(self) -> str:
        line = "".join(self._pieces)
        self._pieces.clear()
        self._length = 0
        return line
