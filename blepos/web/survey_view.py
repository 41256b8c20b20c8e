"""The survey's summary for the web UI: entries, coverage per floor and the next point."""

from collections.abc import Container, Mapping
from contextlib import suppress

from blepos.application.survey.coverage import (
    SPACING_M,
    compute_gaps_m,
    plan_grid,
    suggest_next_point,
)
from blepos.core.records import Location
from blepos.core.site import Site
from blepos.errors import InputError
from blepos.storage.recordings import list_visible_files
from blepos.storage.survey.directory import SurveyDirectory, SurveyEntry

COVERAGE_RADIUS_M = SPACING_M  # around each survey point
_MAX_GAPS = 2000


def describe_survey(
    directory: SurveyDirectory,
    site: Site,
    rejection_reasons: Mapping[int, str],
    active_entries: Container[int],
) -> dict[str, object]:
    """Return the entries in `directory` and their coverage of `site`.

    `rejection_reasons` maps entry numbers to the reasons for their exclusion, where known.
    `active_entries` are being recorded, and are omitted.
    """
    try:
        entries, file_count, fault = (
            directory.list_entries(),
            len(list_visible_files(directory.path)),
            None,
        )
        quarantined_entries = directory.quarantined.list_entries(excluded_numbers=active_entries)
    except (InputError, OSError) as error:
        entries, quarantined_entries, file_count, fault = [], [], 0, str(error)
    has_no_floors = not site.floors
    surveyed_points = [
        p._replace(floor=None) if has_no_floors else p for e in entries for p in e.positions
    ]
    grid_points = []
    with suppress(InputError):  # the site is too large for a grid
        grid_points = plan_grid(site)
    return {
        "entries": [*map(_serialize_entry, entries)],
        "doubtful": [
            _serialize_entry(entry) | {"why": rejection_reasons.get(entry.number)}
            for entry in quarantined_entries
        ],
        "files": file_count,
        "reach_m": COVERAGE_RADIUS_M,
        "floors": [
            _compute_floor_coverage(site, floor, grid_points, surveyed_points)
            for floor in site.floor_names
        ],
        "fault": fault,
    }


def _serialize_entry(entry: SurveyEntry) -> dict[str, object]:
    return {
        "number": entry.number,
        "kind": entry.kind,
        "finished": entry.finished,
        "places": entry.positions,
        "zone": entry.zone and entry.zone.zone,
        "floor": entry.floor,
    }


def _compute_floor_coverage(
    site: Site, floor: str | None, grid_points: list[Location], surveyed_points: list[Location]
) -> dict[str, object]:
    """Return the covered fraction of `floor`, its uncovered points and the best next point."""
    floor_points = [point for point in grid_points if point.floor == floor]
    distances_m = compute_gaps_m(floor_points, surveyed_points)
    gaps = [
        point[:2]
        for point, distance_m in zip(floor_points, distances_m, strict=True)
        if distance_m > COVERAGE_RADIUS_M
    ]
    return {
        "name": floor,
        "covered": 1 - len(gaps) / len(floor_points) if floor_points else None,
        "gaps": gaps[:: len(gaps) // _MAX_GAPS + 1],
        "next": suggest_next_point(site, floor, surveyed_points) if floor_points else None,
    }
