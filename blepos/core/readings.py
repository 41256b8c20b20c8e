"""Reports converted to NumPy columns of readings."""

import math
import struct
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from blepos.core.records import MAX_VALID_RSSI_DBM, Report
from firmware_protocol import NOT_HEARD_DBM

_ANTENNA_INDICES = [bytes(range(count)) for count in range(256)]
_NEPERS_PER_DB = np.array(np.log(10) / 20, np.float32)


class Readings(NamedTuple):
    """Valid readings in columns. `row` is the index of each reading's fingerprint."""

    row: np.ndarray
    anchor: np.ndarray
    antenna: np.ndarray
    channel: np.ndarray
    rssi_dbm: np.ndarray
    mean_over_s: np.ndarray  # 0 unless the RSSI is a running mean

    @classmethod
    def from_reports(
        cls,
        reports: Sequence[Report],
        rows: Iterable[int],
        anchors: Mapping[str, int],
        dropped: Counter[str],
    ) -> Self:
        """Return the valid readings of `reports`, and count the others in `dropped`.

        `rows` gives the row of each report, and `anchors` maps anchor keys to indices.
        """
        rssi_values: list[float] = []
        channels: list[int] = []
        sizes, anchor_indices, mean_windows_s = [], [], []
        for report in reports:  # in one pass, since they are no longer in the CPU cache
            rssi_values += report.rssi_dbm
            channels += report.channels
            sizes.append(len(report.rssi_dbm))
            anchor_indices.append(anchors[report.anchor])
            mean_windows_s.append(report.mean_over_s)
        # `struct` converts Python numbers faster than `np.fromiter` does.
        rssi_doubles = struct.pack(f"{len(rssi_values)}d", *rssi_values)
        rssi_dbm = np.frombuffer(rssi_doubles).astype(np.float32)
        channel = np.frombuffer(bytes(channels), np.uint8)
        antenna = np.frombuffer(b"".join([_ANTENNA_INDICES[size] for size in sizes]), np.uint8)
        report_index = np.arange(len(sizes)).repeat(np.frombuffer(bytes(sizes), np.uint8))
        anchor = np.fromiter(anchor_indices, np.int16, len(sizes))
        mean_over_s = (
            np.array(mean_windows_s, "f2") if any(mean_windows_s) else np.zeros(len(sizes), "f2")
        )
        # A missed detection still has a channel, so only its RSSI identifies it.
        detected = rssi_dbm > NOT_HEARD_DBM
        (valid_indices,) = (detected & (rssi_dbm <= MAX_VALID_RSSI_DBM)).nonzero()
        if len(valid_indices) < len(report_index):
            dropped["not_heard"] += len(report_index) - (
                detected_count := int(np.count_nonzero(detected))
            )
            dropped["impossible_level"] += detected_count - len(valid_indices)
            report_index, rssi_dbm = report_index[valid_indices], rssi_dbm[valid_indices]
            antenna, channel = antenna[valid_indices], channel[valid_indices]
        row = np.fromiter(rows, np.intp, len(sizes))[report_index]
        return cls(row, anchor[report_index], antenna, channel, rssi_dbm, mean_over_s[report_index])

    def to_reports(self, time: np.ndarray, tag: str, anchors: Sequence[str]) -> list[Report]:
        """Return the readings as reports of `tag`. `time` has an entry per reading.

        Consecutive readings of one anchor's antennas at one time form one report.
        """
        reports: list[Report] = []
        last_key, channels, levels_dbm = None, list[int](), list[float]()
        rows = zip(*(column.tolist() for column in (time, *self[1:])), strict=True)
        for now, anchor, antenna, channel, rssi_dbm, mean_over_s in rows:
            if (now, anchor) != last_key or antenna < len(channels):
                last_key, channels, levels_dbm = (now, anchor), [], []
                fields = tag, anchors[anchor], channels, levels_dbm, None, mean_over_s
                reports.append(Report(now, now, *fields))
            missing_count = antenna - len(channels)
            channels += [0] * missing_count + [channel]
            levels_dbm += [NOT_HEARD_DBM] * missing_count + [rssi_dbm]
        return reports

    def select_subset(self, selection: np.ndarray | slice) -> Self:
        return type(self)(*(column[selection] for column in self))

    def compute_flat_indices(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return each reading's flat index in `shape`: rows × anchors × antennas × channels."""
        return np.asarray(np.ravel_multi_index(self[:4], shape, "wrap"))

    def sum_amplitudes(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return the amplitude sum and the reading count of each cell of `shape`, stacked.

        Deep, short fades bias a mean of amplitudes less than a mean of decibels.
        """
        totals = np.zeros((2, math.prod(shape)), np.float32)
        flat_indices = self.compute_flat_indices(shape)
        np.add.at(totals[0], flat_indices, np.exp(self.rssi_dbm * _NEPERS_PER_DB))
        np.add.at(totals[1], flat_indices, np.float32(1))
        return totals.reshape(2, *shape)
