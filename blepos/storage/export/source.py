"""The input of an export. It is read twice, so that it need not be held in memory."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path

from blepos.core.ids import normalize_anchor_id
from blepos.core.site import MAX_ANCHORS, Site
from blepos.errors import InputError
from blepos.storage.survey.files import SurveyFile, make_tags_not_found_error, read_files
from blepos.storage.tables.header import ColumnNames
from firmware_protocol import NOT_HEARD_DBM


class ExportSource:
    """A summary of the recordings at `path`, which is a file or a directory.

    If `tags` is not empty, all other tags are excluded.
    """

    def __init__(
        self,
        path: Path,
        site: Site | None,
        tags: Collection[str],
        columns: ColumnNames | None = None,
    ) -> None:
        self.path, self.site = path, site
        self.files: list[SurveyFile] = []
        self.dropped = Counter[str]()
        self.tag_counts = Counter[str]()
        self.channels: dict[str, set[int]] = {}  # by anchor: the channels with any reading
        self.label_types: set[type] = set()  # the types of the reports' ground-truth labels
        self.has_floors = False
        self.ignored = read_files(
            [path], lambda p: self._scan_file(SurveyFile(p, site, tags, columns))
        )
        if not self.channels and tags:
            raise make_tags_not_found_error(tags, path)
        if not self.channels:
            raise InputError(f"{path}: no readings found; give a recording or a survey")

    @property
    def anchors(self) -> list[str]:
        """The anchors with any reading: the site's in site order, then the others sorted."""
        site_keys = [normalize_anchor_id(id) for id in self.site.anchors] if self.site else []
        other_keys = sorted(self.channels.keys() - site_keys)
        return [key for key in site_keys if key in self.channels] + other_keys

    def _scan_file(self, file: SurveyFile) -> None:
        for report in file.iter_reports(self.dropped):
            self.label_types.add(type(report.ground_truth))
            self.has_floors |= bool(report.ground_truth and report.ground_truth.floor)
            for channel, dbm in zip(report.channels, report.rssi_dbm, strict=True):
                if dbm > NOT_HEARD_DBM:
                    self.channels.setdefault(report.anchor, set()).add(channel)
            if len(self.channels) > MAX_ANCHORS:
                raise InputError(f"{file.path}: over the limit of {MAX_ANCHORS} anchors; split it")
        self.tag_counts.update(file.tag_counts)
        self.files.append(file)
