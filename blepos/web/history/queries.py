"""History queries of the web UI: timelines, visits, playback paths and a heat map."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from blepos.storage.history.journal import PERSON_PREFIX
from blepos.storage.history.reader import HistoryQuery, HistoryReader, Visit, read_history
from blepos.storage.tables.cells import MAX_TIME_S
from blepos.web.feed import Feed
from blepos.web.server import WebServer

MAX_TIMELINES = 40
TIMELINE_BIN_COUNT = 720  # enough for a screen's resolution
VISITS_PER_PAGE = 50
MAX_PLAYBACK_POINTS = 20_000
MAX_HEAT_MAP_CELLS = 4000

_HEAT_MAP_CELL_SIZE_M = 0.5

Timestamp = Annotated[float, Meta(gt=-MAX_TIME_S, lt=MAX_TIME_S)]


class HistoryRequest(Struct):
    """The time range, in Unix seconds, and the tags of a history query."""

    start: Timestamp
    end: Timestamp
    tags: Annotated[list[str], Meta(max_length=MAX_TIMELINES)] = []
    offset: Annotated[int, Meta(ge=0)] = 0  # the index of the first visit to list

    def __post_init__(self) -> None:
        if self.end - self.start < 0.01:
            raise ValueError("the end must be after the start")


def register_history_routes(server: WebServer, feed: Feed, get_path: Callable[[], Path]) -> None:
    """Register the history routes on `server`, for the database that `get_path` returns."""
    query_lock = asyncio.Lock()  # limits the CPU taken from positioning

    def run_query(handler: Any, request: HistoryRequest) -> object:
        if not get_path().exists():
            return None
        with read_history(get_path()) as history:
            query = HistoryQuery(request.tags, (), request.start, request.end)
            return handler(history, query, *[request.offset] * (handler is query_visits))

    async def run_query_in_thread(handler: Any, request: HistoryRequest) -> object:
        async with query_lock:
            return await asyncio.to_thread(run_query, handler, request)

    for route, handler in {
        "contents": query_contents,
        "timelines": query_timelines,
        "visits": query_visits,
        "paths": query_paths,
        "heat": query_heat_map,
    }.items():
        server.add_json_route(
            f"history/{route}", HistoryRequest, partial(run_query_in_thread, handler)
        )
    feed.add_script("history/tab.js")


def query_contents(history: HistoryReader, _: HistoryQuery) -> object:
    """Return the history's tags and time range, and whether writing has finished."""
    return {
        "tags": history.list_tag_names(),
        "extent": history.get_time_range(),
        "is_whole": not history.has_active_writer,
    }


def query_timelines(history: HistoryReader, query: HistoryQuery) -> object:
    """Return the zone timeline of each tag in `query`."""
    return {
        tag: _build_timeline(history.query_visits(query._replace(tags=[tag])), query)
        for tag in query.tags
    }


def query_visits(history: HistoryReader, query: HistoryQuery, offset: int) -> object:
    """Return the page of visits from index `offset`, and the dwell time per zone."""
    visits = list(history.query_visits(query))
    return {
        "visits": visits[offset : offset + VISITS_PER_PAGE],
        "offset": offset,
        "page_size": VISITS_PER_PAGE,
        "total": len(visits),
        "dwell": history.query_dwell_times(query),
    }


def query_paths(history: HistoryReader, query: HistoryQuery) -> object:
    """Return each tag's points and visits. The range is truncated if it has too many points."""
    # Plus each tag's initial point.
    max_points = MAX_PLAYBACK_POINTS + len(history.list_tag_names())
    points = list(islice(history.query_track(query), max_points))
    end = points[-1].time if len(points) == max_points else query.end
    tags = defaultdict[str, dict[str, list[object]]](lambda: {"stays": [], "points": []})
    for visit in history.query_visits(query._replace(end=end)):
        tags[visit.tag]["stays"].append((visit.entered, visit.entered + visit.seconds, visit.zone))
    for p in points:
        tags[p.tag]["points"].append((p.time, p.x, p.y, p.accuracy, p.floor))
    return {"start": query.start, "end": end, "asked_end": query.end, "tags": tags}


def query_heat_map(history: HistoryReader, query: HistoryQuery) -> object:
    """Return the seconds per grid cell and per zone, enlarging cells to limit their count."""
    cell_m, seconds_by_cell = (
        _HEAT_MAP_CELL_SIZE_M,
        history.compute_heatmap(query, _HEAT_MAP_CELL_SIZE_M),
    )
    while len(seconds_by_cell) > MAX_HEAT_MAP_CELLS:
        merged_cells = defaultdict[tuple[str | None, int, int], float](float)
        for (floor, column, row), seconds in seconds_by_cell.items():
            merged_cells[floor, column // 2, row // 2] += seconds
        cell_m, seconds_by_cell = 2 * cell_m, merged_cells
    zones = defaultdict[str, float](float)
    for dwell in history.query_dwell_times(query):
        if query.tags or not dwell.tag.startswith(PERSON_PREFIX):  # already counted as a tag
            zones[dwell.zone] += dwell.seconds
    return {
        "cell_m": cell_m,
        "cells": [(*cell, s) for cell, s in seconds_by_cell.items()],
        "zones": zones,
    }


def _build_timeline(visits: Iterable[Visit], query: HistoryQuery) -> list[list[Any]]:
    """Return [start, end, zone] runs, with times as fractions of the range of `query`.

    Each bin is assigned the zone that covers the largest part of it.
    """
    bins_per_s = TIMELINE_BIN_COUNT / (query.end - query.start)
    bins = defaultdict[int, dict[str, float]](lambda: defaultdict(float))
    for visit in visits:
        start_bin = max((visit.entered - query.start) * bins_per_s, 0)
        end_bin = min(
            (visit.entered + visit.seconds - query.start) * bins_per_s, TIMELINE_BIN_COUNT
        )
        for bin_index in range(int(start_bin), math.ceil(end_bin)):
            bins[bin_index][visit.zone] += min(end_bin, bin_index + 1) - max(start_bin, bin_index)
    runs: list[list[Any]] = []
    for bin_index, zone_fractions in sorted(bins.items()):
        zone = max(zone_fractions, key=zone_fractions.__getitem__)
        if runs and runs[-1][1:] == [bin_index, zone]:
            runs[-1][1] += 1
        else:
            runs.append([bin_index, bin_index + 1, zone])
    return [
        [start_bin / TIMELINE_BIN_COUNT, end / TIMELINE_BIN_COUNT, zone]
        for start_bin, end, zone in runs
    ]
