"""A bounded, stratified reservoir of segments.

Segments are in the same stratum if they have the same strongest anchors, so each zone and each
transition between two zones is a stratum. Segments are evicted from the largest stratum. A tag that
is stationary for a week therefore occupies no more of the sample than any other location.
"""

from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Iterable
from operator import attrgetter

import numpy as np

from blepos.storage.sample.segment import Segment

MAX_SEGMENTS = 480  # sixteen hours of one tag
MAX_READINGS = 800_000  # 8 MB
_UNIFORM_AGE_S = 6 * 3600.0  # segments up to this age are retained about uniformly

_Stratum = tuple[str, ...]


class SegmentReservoir:
    """Holds at most `MAX_SEGMENTS` segments and `MAX_READINGS` readings."""

    def __init__(self, segments: Iterable[Segment] = ()) -> None:
        self._strata = defaultdict[_Stratum, list[Segment]](list)  # each in time order
        self._segment_count = self._reading_count = 0
        self.add_segments(segments)

    def __len__(self) -> int:
        return self._segment_count

    @property
    def segments(self) -> list[Segment]:
        """The retained segments, in time order."""
        retained = (segment for stratum in self._strata.values() for segment in stratum)
        return sorted(retained, key=attrgetter("start", "tag"))

    def add_segments(self, segments: Iterable[Segment]) -> None:
        """Add `segments`, evicting from the largest stratum while a limit is exceeded."""
        for segment in segments:
            insort(self._strata[_get_stratum(segment)], segment, key=attrgetter("start"))
            self._segment_count, self._reading_count = (
                self._segment_count + 1,
                self._reading_count + segment.reading_count,
            )
            while self._segment_count > MAX_SEGMENTS or self._reading_count > MAX_READINGS:
                stratum, candidates = max(
                    self._strata.items(), key=lambda k: (len(k[1]), -k[1][0].start)
                )
                self._remove_segment(stratum, _select_eviction_index(candidates))

    def _remove_segment(self, stratum: _Stratum, index: int) -> None:
        self._segment_count, self._reading_count = (
            self._segment_count - 1,
            self._reading_count - self._strata[stratum][index].reading_count,
        )
        del self._strata[stratum][index]
        if not self._strata[stratum]:
            del self._strata[stratum]


def _get_stratum(segment: Segment) -> _Stratum:
    """Return the strongest anchor in the first third of `segment`, and in its last third."""
    readings = segment.readings
    third_length = -(-len(readings) // 3)
    ends = readings[:third_length], readings[-third_length:]
    counts = (np.bincount(end["anchor"]) for end in ends)
    sums = (np.bincount(end["anchor"], end["dbm"]) for end in ends)
    # A pseudo-reading of −100 dBm keeps an anchor with few readings from being the strongest.
    means = ((total - 100) / (count + 1) for total, count in zip(sums, counts, strict=True))
    return tuple(segment.anchors[mean.argmax()] for mean in means)


def _select_eviction_index(segments: list[Segment]) -> int:
    """Return the index of the segment to evict from `segments`.

    Among those of the most frequent tag, it is the one whose removal leaves the smallest time gap
    relative to its age. Recent hours thus stay dense, for early change detection, and older data
    becomes progressively sparser.
    """
    ((tag, _),) = Counter(segment.tag for segment in segments).most_common(1)
    tag_indices = [index for index, segment in enumerate(segments) if segment.tag == tag]
    if len(tag_indices) < 3:
        return tag_indices[0]
    start = np.array([segments[index].start for index in tag_indices])
    relative_gap = (start[2:] - start[:-2]) / (start[-1] - start[1:-1] + _UNIFORM_AGE_S)
    return tag_indices[1 + int(relative_gap.argmin())]
