"""Decodes one coordinator's byte stream into the pipeline's reports."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache

import firmware_protocol as wire
from blepos.core.assembly import MAX_REPORT_AGE_S
from blepos.core.identity import normalize_identity
from blepos.core.ids import format_address, may_rotate, normalize_anchor_id
from blepos.core.records import Report
from blepos.core.site import MAX_ANCHORS, Site, get_self_mode_keys
from blepos.receivers.clocks import ArrivalClockAligner, OrderClockAligner
from firmware_protocol.messages import SELF_OPEN_S

# Frames have no checksum, so line noise occasionally produces a spurious sender.
_MAX_SENDERS = 10 * MAX_ANCHORS


@dataclass(slots=True)
class _SelfModeRounds:
    """Groups a tag's self-mode reports, which are measured one anchor after another.

    All reports of one round get the same timestamp, so the pipeline treats them as one
    advertisement.
    """

    tag: str
    start_time: float = -math.inf
    anchors: set[str] = field(default_factory=set)

    def assign_time(self, anchor: str, time: float) -> float:
        """Return the start time of the round to which `anchor`'s report at `time` belongs."""
        # A late report from a finished round.
        if SELF_OPEN_S < self.start_time - time < MAX_REPORT_AGE_S:
            return time
        if anchor in self.anchors or abs(time - self.start_time) > SELF_OPEN_S:
            self.start_time, self.anchors = time, set()
        self.anchors.add(anchor)
        return self.start_time


@lru_cache(maxsize=4096)
def _parse_address(address: int) -> tuple[str, bool]:
    """Return the tag id for `address`, and whether the address may rotate.

    The bits above the low 48 hold the address type, where 0 is public.
    """
    return (id := format_address(address)), address >> 48 > 0 and may_rotate(id)


class RigStreamDecoder:
    """Parses the rig's frames and converts them to reports on a common clock."""

    def __init__(self, dropped: Counter[str], site: Site | None = None) -> None:
        """`site` maps the anchor numbers of self mode to anchors. `dropped` counts bad input."""
        self._live_clocks = ArrivalClockAligner()
        self._tag_clocks = ArrivalClockAligner(SELF_OPEN_S)
        self._dump_clocks = OrderClockAligner()
        self._decoder = wire.Decoder()
        self._anchor_keys: dict[str, str] = {}
        self._self_mode_keys = get_self_mode_keys(site)
        self._rounds: dict[str, _SelfModeRounds] = {}
        self._dropped = dropped

    def get_clock_offsets_ms(self) -> dict[str, float]:
        """Return how far each active anchor's clock is ahead of the median clock."""
        return self._live_clocks.get_offsets_ms()

    def decode_messages(self, data: bytes) -> list[wire.Message]:
        """Return the messages that `data` completes, and count bad frames and skipped bytes."""
        decoder = self._decoder
        bad_frames, skipped_bytes = decoder.bad_frames, decoder.skipped_bytes
        messages = decoder.feed(data)
        if decoder.bad_frames > bad_frames or decoder.skipped_bytes > skipped_bytes:
            self._dropped["bad_frames"] += decoder.bad_frames - bad_frames
            self._dropped["noise_bytes"] += decoder.skipped_bytes - skipped_bytes
        return messages

    def extract_reports(
        self, messages: Iterable[wire.Message], arrival: float | None
    ) -> list[Report]:
        """Return the reports among `messages`. `arrival` is None for a dump without timestamps."""
        reports, numbered_keys = [], self._self_mode_keys
        anchor_keys, live_clocks = self._anchor_keys, self._live_clocks
        dump_clocks, report_type = self._dump_clocks, wire.Report
        last_address, tag, rotates = -1, "", False
        for message in messages:
            if type(message) is not report_type:
                continue
            sender, address, clock_ms, channels, rssi_dbm, _ = message
            if address != last_address:  # the reports of one advertisement are mostly consecutive
                if address in numbered_keys:
                    reports += self._convert_self_mode_report(message, arrival)
                    continue
                last_address, (tag, rotates) = address, _parse_address(address)
            if not (anchor := anchor_keys.get(sender) or self._register_sender(sender)):
                continue
            if arrival is None:
                time = dump_clocks.align_timestamp(anchor, clock_ms, tag)
                now = dump_clocks.now
            else:
                time, now = live_clocks.align_timestamp(anchor, clock_ms, arrival), arrival
            reports.append(Report(now, time, tag, anchor, channels, rssi_dbm, None, 0.0, rotates))
        return reports

    def _convert_self_mode_report(
        self, message: wire.Report, arrival: float | None
    ) -> list[Report]:
        """Convert `message`, whose sender and clock are the tag's and whose address is an
        anchor.
        """
        sender, address, clock_ms, channels, rssi_dbm, _ = message
        if not (rounds := self._rounds.get(sender)):
            if len(self._rounds) >= _MAX_SENDERS:
                self._dropped["too_many_tags"] += 1
                return []
            rounds = self._rounds[sender] = _SelfModeRounds(normalize_identity(sender))
        if arrival is None:
            time = self._dump_clocks.align_unshared_timestamp(sender, clock_ms)
            arrival = self._dump_clocks.now
        else:
            time = self._tag_clocks.align_timestamp(sender, clock_ms, arrival)
        anchor = self._self_mode_keys[address]
        return [
            Report(
                arrival, rounds.assign_time(anchor, time), rounds.tag, anchor, channels, rssi_dbm
            )
        ]

    def _register_sender(self, sender: str) -> str | None:
        """Return the anchor key of a new `sender`, or None if the sender limit is reached."""
        if len(self._anchor_keys) >= _MAX_SENDERS:
            self._dropped["too_many_anchors"] += 1
            return None
        return self._anchor_keys.setdefault(sender, normalize_anchor_id(sender))
