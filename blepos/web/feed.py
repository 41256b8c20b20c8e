"""The web UI's state, as server-sent event frames shared by all browsers, with no queues."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping

import msgspec
from msgspec.structs import replace

from blepos.core.records import (
    AWAY,
    ELSEWHERE,
    Availability,
    Event,
    Location,
    Position,
    ZoneChange,
    ZoneInfo,
)

FRAME_INTERVAL_S = 0.1
MAX_DEPARTED_TAGS = 200
_HEARTBEAT_INTERVAL_FRAMES = 10  # an empty frame each second signals liveness

_encode_json = msgspec.json.Encoder().encode


class Feed:
    """Broadcasts state changes to browsers.

    `tags` holds the positions that are published on MQTT, and `state` holds everything else, by
    key.
    """

    def __init__(self) -> None:
        self.tags: dict[str, Position] = {}
        self.state: dict[str, object] = {}
        self.subscriber_count = 0
        self.listed_tags: Collection[str] = ()  # if not empty, only these are kept after departure
        self._departed: dict[str, Position] = {}  # the last position of each departed tag
        self._unavailable: set[str] = set()
        self._forgotten_tags: set[str] = set()  # their retained positions may still arrive
        self._is_stale = False  # whether `state` lags the two collections above
        self._scripts: list[str] = []
        self._pending_positions: dict[str, Position | None] = {}
        self._pending_state: dict[str, object] = {}
        self._frame_number, self._latest_frame = 0, b""
        self._frame_ready = asyncio.Event()

    def update_state(self, **state: object) -> None:
        """Set the keys in `state`. Those whose values changed are sent in the next frame."""
        self._pending_state |= {k: v for k, v in state.items() if self.state.get(k, ...) != v}
        self.state |= state

    def add_script(self, path: str) -> None:
        """Have the web UI load the module `path`, under `static`. See `slots.js` for its hooks."""
        self._scripts.append(path)
        self.update_state(scripts=[*self._scripts])

    def handle_events(self, events: Iterable[Event]) -> None:
        """Update the tags' positions, zones and availability from pipeline `events`."""
        for event in events:
            if isinstance(event, Position):
                self.tags[event.tag] = self._pending_positions[event.tag] = event
                if self._departed.pop(event.tag, None):
                    self._is_stale = True
            elif isinstance(event, ZoneChange) and event.zone == AWAY:
                self._mark_departed(event.tag)
            elif isinstance(event, ZoneChange) and (last_position := self.tags.get(event.tag)):
                # A zone correction is shown without waiting for the next position.
                zone = None if event.zone == ELSEWHERE else event.zone
                self.tags[event.tag] = self._pending_positions[event.tag] = replace(
                    last_position, zone=zone, probability=None
                )
            elif isinstance(event, Availability):
                (self._unavailable.discard if event.available else self._unavailable.add)(event.tag)
                self._is_stale = True

    def restore_last_position(self, last_position: Position) -> None:
        """Restore a listed tag's `last_position` from a previous run, unless it has a newer one."""
        if last_position.tag not in self.tags.keys() | self._forgotten_tags:
            self._departed.setdefault(last_position.tag, last_position)
            self._is_stale = True

    def get_latest_position(self, tag: str) -> Position | None:
        """Return the latest position of `tag`, even if it has departed."""
        return self.tags.get(tag) or self._departed.get(tag)

    def is_available(self, tag: str) -> bool:
        return tag not in self._unavailable

    def forget_last_positions(self, tags: Collection[str]) -> None:
        """Discard the positions of `tags`, which keep their availability."""
        self._forgotten_tags.update(tags)
        unavailable_tags = self._unavailable.copy()
        for tag in tags:
            self.remove_tag(tag)
        self._unavailable = unavailable_tags

    def remove_tag(self, tag: str) -> None:
        if self.tags.pop(tag, None):
            self._pending_positions[tag] = None
        self._departed.pop(tag, None)
        self._unavailable.discard(tag)
        self._is_stale = True

    def apply_relabel(self, relabel: Callable[[Location | ZoneInfo], Location | ZoneInfo]) -> None:
        """Apply `relabel`, a change of name, origin or scale, to departed tags' positions."""
        for tag, last_position in list(self._departed.items()):
            for label in (
                ZoneInfo(last_position.zone or "", last_position.floor),
                Location(last_position.x or 0, last_position.y or 0, last_position.floor),
            ):
                new_fields = relabel(label)._asdict()
                last_position = replace(
                    last_position,
                    **{
                        k: v
                        for k, v in new_fields.items()
                        if k == "floor" or getattr(last_position, k) is not None
                    },
                )
            self._departed[tag] = last_position
        self._is_stale = True

    @property
    def known_tags(self) -> set[str]:
        return {*self.tags, *self._departed, *self._unavailable}

    def _mark_departed(self, tag: str) -> None:
        last_position = self.get_latest_position(tag)
        self.remove_tag(tag)
        if last_position and (tag in self.listed_tags or not self.listed_tags):
            self._departed[tag] = last_position
            if len(self._departed) > max(MAX_DEPARTED_TAGS, len(self.listed_tags)):
                del self._departed[next(iter(self._departed))]

    async def run(self) -> None:
        """Encode pending changes as one delta frame per frame interval, until cancelled."""
        idle_frame_count = 0
        while True:
            await asyncio.sleep(FRAME_INTERVAL_S)
            idle_frame_count += 1
            if self._is_stale:
                self._is_stale = False
                self.update_state(left=dict(self._departed), unavailable=sorted(self._unavailable))
            if self.subscriber_count and (
                self._pending_positions
                or self._pending_state
                or idle_frame_count >= _HEARTBEAT_INTERVAL_FRAMES
            ):
                self._frame_number, idle_frame_count = self._frame_number + 1, 0
                self._latest_frame = _encode_frame(
                    self._pending_positions, self._pending_state, is_snapshot=False
                )
                self._frame_ready.set()
                self._frame_ready.clear()
            self._pending_positions, self._pending_state = {}, {}

    async def iter_frames(self) -> AsyncIterator[bytes]:
        """Yield frames for one subscriber. After a missed frame, it gets a current snapshot."""
        sent_number: int | None = None
        while True:
            if sent_number == self._frame_number:
                await self._frame_ready.wait()
            is_consecutive, sent_number = sent_number == self._frame_number - 1, self._frame_number
            yield (
                self._latest_frame
                if is_consecutive
                else _encode_frame(self.tags, self.state, is_snapshot=True)
            )


def _encode_frame(
    tags: Mapping[str, Position | None], state: dict[str, object], is_snapshot: bool
) -> bytes:
    return b"data: %b\n\n" % _encode_json({"whole": is_snapshot, "tags": tags, "state": state})
