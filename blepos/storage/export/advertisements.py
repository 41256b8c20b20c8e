"""Groups reports into advertisements by timestamp, ignoring arrival delay, as the logger does."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import zip_longest

from msgspec.structs import replace

from blepos.core.assembly import ADVERTISEMENT_WINDOW_S, MIN_ADVERTISING_INTERVAL_S
from blepos.core.presence import MAX_TAGS
from blepos.core.records import Report
from firmware_protocol import NOT_HEARD_DBM

_MAX_OPEN_ROWS = 80  # per tag
_ROW_TIMEOUT_S = 8.0  # a row is emitted once a report's arrival differs by more than this

AdvertisementRow = dict[str, Report]  # by anchor key, in arrival order


def get_first_report(row: AdvertisementRow) -> Report:
    return next(iter(row.values()))


def group_advertisements(reports: Iterable[Report]) -> Iterator[AdvertisementRow]:
    """Yield the advertisements in `reports`, ordered by their first report."""
    pending_rows: deque[AdvertisementRow] = deque()
    rows_by_tag: dict[str, deque[AdvertisementRow]] = {}
    for report in reports:
        tag_rows = rows_by_tag.setdefault(report.tag, deque())
        if not any(
            _try_add_report(row, report)
            for _, row in zip(range(_MAX_OPEN_ROWS), tag_rows, strict=False)
        ):
            pending_rows.append(row := {report.anchor: report})
            tag_rows.appendleft(row)
        while len(pending_rows) > _MAX_OPEN_ROWS and (
            abs(report.arrival - get_first_report(pending_rows[0]).arrival) > _ROW_TIMEOUT_S
            or len(pending_rows) > MAX_TAGS
        ):
            tag = get_first_report(pending_rows.popleft()).tag
            yield rows_by_tag[tag].pop()
            if not rows_by_tag[tag]:
                del rows_by_tag[tag]
    yield from pending_rows


def _try_add_report(row: AdvertisementRow, report: Report) -> bool:
    """Add `report` to `row` if it is of the same advertisement, and return whether it was."""
    first_report = get_first_report(row)
    if (
        abs(report.time - first_report.time) > ADVERTISEMENT_WINDOW_S
        or report.ground_truth != first_report.ground_truth
    ):
        return False
    if not (existing_report := row.get(report.anchor)):
        row[report.anchor] = report
        return True
    # The second fragment of a split report has only antennas that the first fragment lacks.
    fragments = (
        zip(fragment.rssi_dbm, fragment.channels, strict=True)
        for fragment in (existing_report, report)
    )
    antennas = list(zip_longest(*fragments, fillvalue=(NOT_HEARD_DBM, 0)))
    if (
        abs(report.time - existing_report.time) > MIN_ADVERTISING_INTERVAL_S
        or max(map(min, antennas))[0] > NOT_HEARD_DBM
    ):
        return False
    rssi_dbm, channels = zip(*map(max, antennas), strict=True)
    row[report.anchor] = replace(existing_report, channels=channels, rssi_dbm=rssi_dbm)
    return True
