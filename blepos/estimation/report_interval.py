"""Estimates how often an anchor reports a tag, from a recording."""

import numpy as np

MAX_REPORT_INTERVAL_S = 70.0  # OpenMQTTGateway's default is 65 s
MAX_READING_COUNT = 100_000  # enough for a median


def estimate_report_interval_s(link: np.ndarray, time: np.ndarray) -> float:
    """Return the median time between two reports of one link, at most MAX_REPORT_INTERVAL_S.

    `link` and `time` have one entry per reading, and `link` identifies its tag and anchor.
    Simultaneous readings, as from the antennas of one anchor, are one report.
    """
    link, time = link[:MAX_READING_COUNT], time[:MAX_READING_COUNT]
    order = np.lexsort((time, link))
    gaps_s = np.diff(time[order])[np.diff(link[order]) == 0]
    gaps_s = np.append(gaps_s[gaps_s > 0], MAX_REPORT_INTERVAL_S)
    return min(float(np.quantile(gaps_s, 0.5, method="lower")), MAX_REPORT_INTERVAL_S)
