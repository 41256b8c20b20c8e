"""Merges recordings, stored learning samples and answers into one unlabelled `Dataset`."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from blepos.core.identity import IdentityResolver, normalize_identity
from blepos.core.records import MotionEvent, Report, ZoneInfo
from blepos.core.site import MAX_ANCHORS, Site
from blepos.errors import InputError
from blepos.estimation.anchor_change import AnchorChange
from blepos.storage.dataset import Dataset, LabelInterval
from blepos.storage.recordings import read_captured_motion, read_inputs, read_reports
from blepos.storage.sample.motion import select_motion_events
from blepos.storage.sample.reservoir import SegmentReservoir
from blepos.storage.sample.schema import is_sample_file, read_sample
from blepos.storage.sample.segment import Segment, Segmenter
from blepos.storage.survey.files import ProgressWrapper, read_files
from blepos.storage.tables.header import ColumnNames

_SEGMENTS_PER_ANSWER = 8  # retained, evenly spaced, from a long answered interval


def read_unlabelled_data(
    paths: Iterable[Path],
    site: Site,
    progress: ProgressWrapper = iter,
    tags: Collection[str] = (),
    columns: ColumnNames | None = None,
    answers: Iterable[LabelInterval] = (),
    answer_paths: Iterable[Path] = (),
    motion: Iterable[MotionEvent] = (),
) -> Dataset:
    """Return a bounded sample of the recordings and stored samples at `paths`.

    Ground-truth labels are ignored. If `tags` is not empty, all other tags are excluded. Segments
    within `answers` are retained in preference to others. Each of `answer_paths` is an answer that
    the service stored, with its own readings. `motion` is added to the files' motion events.
    """
    paths, sampler = list(paths), _Sampler(site, tags, columns, answers)
    for path in answer_paths:
        sampler.add_answer_file(path)
    ignored = read_files(paths, sampler.add_file, progress)
    source = ", ".join(map(str, paths))
    if not (segments := sampler.list_segments()):
        raise InputError(
            f"--learn {source}: no {'--tag' if tags else 'tag'} is heard there for more than a "
            "few seconds; give a recording with times in it, such as one by `blepos record`"
        )
    if len({anchor for segment in segments for anchor in segment.anchors}) > MAX_ANCHORS:
        raise InputError(f"{source}: over the limit of {MAX_ANCHORS} anchors; split the site")
    successors = site.get_replacement_keys()
    data = Dataset.from_segments(
        replace(
            segment,
            anchors=[successors.get(key, key) for key in segment.anchors],
            offsets_db={successors.get(key, key): db for key, db in segment.offsets_db.items()},
        )
        for segment in segments
    )
    data.answers = sampler.answers
    data.motion = select_motion_events([*sampler.motion, *motion], segments)
    data.changes, data.relocation_times = sampler.changes, sampler.relocation_times
    data.dropped, data.ignored = +sampler.dropped, ignored
    return data


class _Sampler:
    """Accumulates the contents of files. Answered segments do not compete with the others."""

    def __init__(
        self,
        site: Site,
        tags: Collection[str],
        columns: ColumnNames | None,
        answers: Iterable[LabelInterval],
    ) -> None:
        self._site, self._columns = site, columns
        self._identities = IdentityResolver.from_tags(tags) if tags else None
        self.answers = [answer._replace(tag=normalize_identity(answer.tag)) for answer in answers]
        self.motion: list[MotionEvent] = []
        self.changes: list[AnchorChange] = []
        self.relocation_times: dict[str, float] = {}
        self.dropped = Counter[str]()
        self._unanswered, self._answered = SegmentReservoir(), SegmentReservoir()
        self._stored_segments = defaultdict[str, list[Segment]](list)  # of answer files, by tag
        # By tag: for each answer, the parts of its interval that have a retained segment.
        self._covered_parts = defaultdict[str, dict[LabelInterval, set[int]]](dict)
        for answer in self.answers:
            self._covered_parts[answer.tag][answer] = set()

    def list_segments(self) -> list[Segment]:
        """Return the retained segments."""
        stored = [segment for segments in self._stored_segments.values() for segment in segments]
        return [*self._unanswered.segments, *self._answered.segments, *stored]

    def add_answer_file(self, path: Path) -> None:
        """Add the answer at `path`. Its readings replace those of the same time in other files."""
        reports = [*filter(self._is_selected, read_reports(path, self._site, self.dropped))]
        segmenter = Segmenter(self.dropped, min_duration_s=0)
        if not (segments := [*segmenter.push_inputs(reports), *segmenter.flush_segments()]):
            return
        tag, label = segments[0].tag, reports[0].ground_truth
        zone = label.zone if isinstance(label, ZoneInfo) else None
        self.answers.append(LabelInterval(tag, segments[0].start, segments[-1].end, zone))
        self._stored_segments[tag] += [s for s in segments if not self._is_stored(s)]

    def add_file(self, path: Path) -> None:
        """Add the recording or stored sample at `path`."""
        segments: Iterable[Segment]
        if is_sample_file(path):
            sample = read_sample(path)
            segments = filter(self._is_selected, sample.segments)
            self.motion += sample.motion
            self.changes += sample.changes
            self.relocation_times |= sample.relocation_times
        else:
            segments = self._read_segments(path)
            self.motion += read_captured_motion(path)
        for segment in segments:
            if not self._is_stored(segment):
                reservoir = self._answered if self._cover_answers(segment) else self._unanswered
                reservoir.add_segments([segment])

    def _is_selected(self, item: Report | Segment) -> bool:
        return not self._identities or self._identities.is_listed(item.tag)

    def _is_stored(self, segment: Segment) -> bool:
        """Return whether `segment` overlaps the readings of an answer file."""
        stored = self._stored_segments.get(segment.tag, ())
        return any(other.start <= segment.end and segment.start <= other.end for other in stored)

    def _cover_answers(self, segment: Segment) -> bool:
        """Record the parts of answers that `segment` covers, and return whether any is new."""
        is_new, start, end = False, segment.start, segment.end
        for answer, parts in self._covered_parts.get(segment.tag, {}).items():
            if start <= answer.end and answer.start <= end:
                part_s = max(answer.end - answer.start, 1) / _SEGMENTS_PER_ANSWER
                part = math.floor(max(start - answer.start, -1) / part_s)
                is_new |= part not in parts
                parts.add(part)
        return is_new

    def _read_segments(self, path: Path) -> Iterator[Segment]:
        segmenter = Segmenter(self.dropped)
        for batch in read_inputs(path, self._site, self.dropped, self._identities, self._columns):
            selected = [i for i in batch if type(i) is not Report or self._is_selected(i)]
            self.dropped["unlisted_tag"] += len(batch) - len(selected)
            yield from segmenter.push_inputs(selected)
        yield from segmenter.flush_segments()
