"""Estimation of the simulator's propagation parameters from real recordings.

    python -m tools.papers.fit_propagation DIRECTORY

DIRECTORY contains the recordings of Polak et al. (2021): `site.toml`, and the rig logs in
`corridor/`. A cell is one anchor's antenna on one channel, at one survey point.
"""

import argparse
import csv
import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from blepos.core.ids import normalize_anchor_id
from blepos.core.site import TAG_HEIGHT_M
from blepos.storage.site import read_site
from firmware_protocol import NOT_HEARD_DBM
from firmware_protocol.logger import LogRow

type Array = NDArray[np.float64]
STEP_M = 0.5  # between the corridor's survey points


def read_cells(log: Path) -> tuple[list[str], Array]:
    """Return the anchor ids, and RSSI by (row, anchor, antenna, channel) with NaN if missing."""
    with log.open(newline="") as file:
        rows = [LogRow.parse(fields) for fields in csv.reader(file) if fields]
    rssi_dbm = np.array([row.rssi_dbm for row in rows])[..., None]
    on_channel = np.array([row.channels for row in rows])[..., None] == np.arange(3)
    detected = on_channel & (rssi_dbm > NOT_HEARD_DBM)
    return list(rows[0].anchors), np.where(detected, rssi_dbm, np.nan)


def main(data_directory: Path) -> None:
    logs = sorted((data_directory / "corridor").glob("dist.*mX*m.txt"))
    survey_points = np.array([re.findall(r"\d+(?:\.\d+)?", log.name) for log in logs], dtype=float)
    means, noise, missing = [], [], []
    for log in logs:
        ids, rssi_dbm = read_cells(log)
        means.append(np.nanmean(rssi_dbm, axis=0))
        noise.append(np.nanstd(rssi_dbm, axis=0))
        missing.append(np.isnan(rssi_dbm).all(axis=-1).mean())
    cells = np.array(means)
    point_dbm = np.nanmean(cells, axis=(2, 3))
    fading_std_db = np.sqrt(np.nanvar(cells, axis=(2, 3), ddof=1).mean())

    site = read_site(data_directory / "site.toml")
    anchor_positions = {
        normalize_anchor_id(id): (a.x, a.y, a.z - TAG_HEIGHT_M) for id, a in site.anchors.items()
    }
    anchors = np.array([anchor_positions[normalize_anchor_id(id)] for id in ids])
    distance_m = np.linalg.norm(np.pad(survey_points, ((0, 0), (0, 1)))[:, None] - anchors, axis=-1)
    log_distance = np.log10(distance_m)
    slope_db, at_1_m_dbm = np.polyfit(log_distance.ravel(), point_dbm.ravel(), 1)
    residual_db = point_dbm - (at_1_m_dbm + slope_db * log_distance)
    # The mean of twelve cells keeps a twelfth of the fading's variance, which is not shadowing.
    shadowing_db = np.sqrt(residual_db.var() - fading_std_db**2 / 12)

    print(f"spots                        {len(logs)}")
    print(f"level at 1 m                 {at_1_m_dbm:.1f} dBm")
    print(f"path loss exponent           {-slope_db / 10:.2f}")
    print(f"shadowing                    {shadowing_db:.1f} dB")
    print(f"spread between the 12 cells  {fading_std_db:.1f} dB")
    print(f"noise within a cell, median  {np.nanmedian(noise):.1f} dB")
    print(f"noise within a cell, RMS     {np.sqrt(np.nanmean(np.square(noise))):.1f} dB")
    print(f"missing readings             {np.mean(missing):.1%}")
    offsets_m = survey_points[:, None] - survey_points
    for lag_m in STEP_M * np.array([1, 2, 4, 8]):
        a, b = np.nonzero((offsets_m == (lag_m, 0)).all(axis=-1))
        correlation = (residual_db[a] * residual_db[b]).mean() / shadowing_db**2
        print(f"shadowing shared at {lag_m:.1f} m    {correlation:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    main(parser.parse_args().directory)
