"""Lays out the page's plot of GPU memory."""

from types import SimpleNamespace

LEFT, WIDTH, TOP, HEIGHT, STROKE = 100, 890, 12, 170, 2


class MemoryPlot:
    """Over steps if the run has trained, and otherwise over time."""

    def __init__(self, memory: SimpleNamespace) -> None:
        self.peak, self.lines, self.samples = memory.peak_bytes, memory.lines, memory.samples
        steps = [sample.step for sample in self.samples]
        self.by_step = len(set(steps)) > len(steps) / 2
        self._places = steps if self.by_step else [sample.seconds for sample in self.samples]
        self.first, self.last = min(self._places), max(self._places)
        self.highest = max(1, self.peak, *(sample.reserved_bytes for sample in self.samples))

    @property
    def shows_reserved(self) -> bool:
        """Whether that line ever comes out from under the other."""
        gaps = (sample.reserved_bytes - sample.allocated_bytes for sample in self.samples)
        return bool(HEIGHT * max(gaps) / self.highest > STROKE)

    def size_of(self, line: SimpleNamespace) -> int:
        """Counted as the plot counts, if the report is new enough to tell."""
        return int(line.allocated_bytes or line.bytes)

    def height_of(self, size: int) -> float:
        return float(round(TOP + HEIGHT * (1 - size / self.highest), 1))

    def points(self, field: str) -> list[tuple[float, float]]:
        span = (self.last - self.first) or 1
        return [
            (
                round(LEFT + WIDTH * (place - self.first) / span, 1),
                self.height_of(getattr(sample, field)),
            )
            for place, sample in zip(self._places, self.samples, strict=True)
        ]
