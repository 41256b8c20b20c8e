"""The base class of simulations: simulated time, ground truth and tag steering."""

from blepos.sim.source import ReceptionSource, TruePosition


class Simulation:
    """Times are in seconds from the start. Steering takes effect at `now_s`."""

    def __init__(self, source: ReceptionSource, start_s: float) -> None:
        self.now_s = start_s
        self._source = source

    @property
    def tags(self) -> list[str]:
        return self._source.tags

    def truth(self, tag: str, time_s: float) -> TruePosition:
        """Return the true (x, y, floor name) of `tag` at `time_s`."""
        return self._source.get_true_position(tag, time_s)

    def hold(self, tag: str, x: float, y: float, floor: str | None = None) -> None:
        """Hold `tag` at (`x`, `y`) on `floor`, which defaults to its current floor."""
        self._source.get_trajectory(tag).hold_position(self.now_s, x, y, floor)

    def walk(self, tag: str, x: float, y: float) -> float:
        """Move `tag` in a straight line to (`x`, `y`) and hold it. Return the duration in
        seconds.
        """
        return self._source.get_trajectory(tag).walk_to(self.now_s, x, y)

    def wander(self, tag: str, zone: str) -> None:
        """Put `tag` in `zone`, and move it randomly within that zone."""
        self._source.get_trajectory(tag).start_random_walk(self.now_s, zone)

    def release(self, tag: str) -> None:
        """Resume the random movement of `tag` over its floor, from its current position."""
        self._source.get_trajectory(tag).start_random_walk(self.now_s, None)
