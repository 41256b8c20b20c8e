"""The tags in range and their RSSI, so that a user can identify one by holding it close."""

from dataclasses import dataclass, field

from blepos.core.settings import Settings
from blepos.receivers.inputs import DecodedInput

MAX_TAGS = 1000
MAX_UNLISTED_TAGS_SHOWN = 50

_PEAK_DECAY_DB_PER_S = 2.0
_SHORT_TIMEOUT_S, _DEFAULT_TIMEOUT_S = 10.0, 70.0  # slow receivers pause for about 60 s


@dataclass(slots=True)
class RssiSample:
    level_dbm: int
    time: float


@dataclass(slots=True)
class _NearbyTag:
    peak: RssiSample
    anchor: str  # the anchor that received the peak
    last_detection_time: float
    samples: dict[str, RssiSample] = field(default_factory=dict)  # the latest, by anchor
    name: str | None = None  # the advertised name


class NearbyTags:
    """Tracks the decaying peak RSSI of each detected tag, and its latest RSSI per anchor."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._tags: dict[str, _NearbyTag] = {}

    def handle_input(self, decoded_input: DecodedInput) -> None:
        now, tags = decoded_input.record.arrival, self._tags
        for report in decoded_input.reports:
            sample = RssiSample(round(max(report.rssi_dbm)), now)
            if not (nearby_tag := tags.get(report.tag)):
                if len(tags) >= MAX_TAGS and report.tag not in self.settings.names:
                    continue
                nearby_tag = tags[report.tag] = _NearbyTag(sample, report.anchor, now)
            nearby_tag.last_detection_time, nearby_tag.samples[report.anchor] = now, sample
            decay_db = _PEAK_DECAY_DB_PER_S * abs(now - nearby_tag.peak.time)
            if sample.level_dbm >= nearby_tag.peak.level_dbm - decay_db:
                nearby_tag.peak, nearby_tag.anchor = sample, report.anchor
        for id, name in decoded_input.advertised_names:
            if id in tags:
                tags[id].name = name

    def get_recent_samples(self, id: str, now: float) -> dict[str, RssiSample]:
        """Return the latest unexpired sample of tag `id` from each anchor."""
        samples = self._tags[id].samples if id in self._tags else {}
        return {
            key: sample
            for key, sample in samples.items()
            if abs(now - sample.time) < _DEFAULT_TIMEOUT_S
        }

    def prune_and_list(self, now: float) -> list[dict[str, object]]:
        """Drop expired tags; return the listed tags by name and the strongest others by id."""
        names = self.settings.names
        # When the table is full, a shorter timeout frees entries sooner.
        timeout_s = (
            (self.settings.away_after_s or _DEFAULT_TIMEOUT_S)
            if len(self._tags) < MAX_TAGS
            else _SHORT_TIMEOUT_S
        )
        self._tags = {
            i: t for i, t in self._tags.items() if abs(now - t.last_detection_time) < timeout_s
        }
        ids = sorted(self._tags, key=lambda id: -self._tags[id].peak.level_dbm)
        visible_ids = [id for id in ids if id in names] + [i for i in ids if i not in names][
            :MAX_UNLISTED_TAGS_SHOWN
        ]
        return [
            {
                "tag": names.get(id, id),
                "name": self._tags[id].name,
                "listed": id in names,
                "level_dbm": self._tags[id].peak.level_dbm,
                "anchor": self._tags[id].anchor,
            }
            for id in visible_ids
        ]
