"""A survey of a simulated site, as a readings table."""

import csv
import io
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from blepos.core.area import build_walkable_areas
from blepos.core.ids import format_address
from blepos.core.site import Site, get_self_mode_keys
from blepos.errors import InputError
from blepos.sim.propagation import Array, Propagation
from blepos.sim.receivers import BleReceivers
from blepos.sim.self_mode import assign_self_mode_addresses
from blepos.sim.source import ADVERTISING_INTERVAL_S
from blepos.sim.tags import FIRST_ADDRESS, FIRST_EUI
from blepos.storage.files import write_atomically
from firmware_protocol import NOT_HEARD_DBM, Mode

COLUMNS = ("time", "tag", "anchor", "rssi", "channel", "antenna", "x", "y")
MAX_POINTS = 1_000_000
TRANSIT_S = 5.0  # unrecorded, so that no fingerprint mixes two points


def write_survey(
    site: Site,
    path: Path,
    spacing_m: float = 1.0,
    seconds: float = 3.0,
    seed: int = 0,
    mode: Mode = Mode.REMOTE,
) -> None:
    """Write to `path` a survey in which one tag stays for `seconds` at each point of a grid."""
    propagation = Propagation(site)
    points = list(_generate_survey_points(site, spacing_m))
    if not points:
        raise InputError(f"no point of a {spacing_m:g} m grid is in a zone; use a smaller spacing")
    rng = np.random.default_rng(seed)
    receivers = BleReceivers(len(propagation.anchors), rng)
    anchors = np.arange(len(propagation.anchors))
    tag, ids = format_address(FIRST_ADDRESS), propagation.anchors
    if mode == Mode.SELF:
        keys = get_self_mode_keys(site)
        tag, ids = (
            f"{FIRST_EUI:016x}",
            [keys[address] for address in assign_self_mode_addresses(site).values()],
        )
    ids = [_format_csv_row([id]) for id in ids]
    with write_atomically(path) as file:
        file.write(f"{_format_csv_row([*COLUMNS, 'floor'] if site.floors else COLUMNS)}\n".encode())
        for point_index, (floor, xy) in enumerate(points):
            time_s = point_index * (seconds + TRANSIT_S) + _sample_advertisement_times(seconds, rng)
            channels = receivers.get_channels(time_s[:, None], anchors)
            cells_dbm = propagation.levels_dbm(xy[None], floor)
            true_dbm = np.take_along_axis(cells_dbm, channels[..., None], axis=-1)[..., 0]
            rssi_dbm = receivers.measure_rssi(true_dbm)
            detected = rssi_dbm > NOT_HEARD_DBM
            columns = *np.nonzero(detected), rssi_dbm[detected], channels[detected]
            times = [f"{when_s:.3f}" for when_s in time_s]
            position_text = _format_csv_row(
                [*xy.tolist(), site.floor_names[floor]] if site.floors else xy.tolist()
            )
            lines = [
                f"{times[time_index]},{tag},{ids[anchor]},{rssi},{channel},{antenna},{position_text}\n"
                for time_index, anchor, antenna, rssi, channel in np.column_stack(columns).tolist()
            ]
            file.write("".join(lines).encode())


def _generate_survey_points(site: Site, spacing_m: float) -> Iterator[tuple[int, Array]]:
    for floor, area in build_walkable_areas(site).items():
        if area.size_m.prod() > MAX_POINTS * spacing_m * spacing_m:
            raise InputError(
                f"a {spacing_m:g} m grid has over {MAX_POINTS:,} points; use a larger spacing"
            )
        xy = area.build_grid(spacing_m).reshape(-1, 2).round(3)
        yield from ((floor, point) for point in xy[area.contains_points(xy)])


def _sample_advertisement_times(seconds: float, rng: np.random.Generator) -> Array:
    gaps_s = rng.uniform(*ADVERTISING_INTERVAL_S, int(seconds / ADVERTISING_INTERVAL_S[0]))
    time_s = np.append(0.0, gaps_s.cumsum())
    return np.asarray(time_s[time_s <= seconds])


def _format_csv_row(fields: Iterable[object]) -> str:
    """Return `fields` as a CSV row, quoted as needed, without a line terminator."""
    csv.writer(text := io.StringIO()).writerow(fields)
    return text.getvalue().removesuffix("\r\n")
