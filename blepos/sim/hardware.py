"""How real receivers differ: RSSI scale, offsets, sparse links and report intervals."""

import random
from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace

from blepos.core.records import MAX_VALID_RSSI_DBM, Report
from blepos.sim.receivers import SENSITIVITY_DBM
from firmware_protocol import NOT_HEARD_DBM

SCALE_DB = 12  # any more, and the simulated limit of range would reach NOT_HEARD_DBM
OFFSETS_DB = (0, 20, -8, 6, -3)  # of each anchor in turn
SPARSE_LOSS_DB, SPARSE_DELIVERY_PROBABILITY = 20, 0.1
SLOW_INTERVAL_S = 5.0

HARDWARE_FAULTS = frozendict(
    {
        "low-scale": f"every receiver reports {SCALE_DB} dB less",
        "high-scale": f"every receiver reports {SCALE_DB} dB more",
        "offsets": f"receivers differ by {min(OFFSETS_DB)} to +{max(OFFSETS_DB)} dB in their RSSI",
        "sparse": f"tags are {SPARSE_LOSS_DB} dB weaker, and only "
        f"{SPARSE_DELIVERY_PROBABILITY:.0%} of packets in range arrive",
        "mixed-rates": f"every second receiver reports a tag only once in {SLOW_INTERVAL_S:g} s",
    }
)


class ReceiverHardware:
    """Applies the HARDWARE_FAULTS among `faults` to the reports of `anchors`."""

    def __init__(self, faults: Collection[str], anchors: Sequence[str], seed: int = 0) -> None:
        self._is_sparse, self._rng = "sparse" in faults, random.Random(f"hardware {seed}")
        scale_db = SCALE_DB * (("high-scale" in faults) - ("low-scale" in faults))
        self._offsets_db = {
            anchor: scale_db + OFFSETS_DB[index % len(OFFSETS_DB)] * ("offsets" in faults)
            for index, anchor in enumerate(anchors)
        }
        self._slow_anchors = set(anchors[1::2] if "mixed-rates" in faults else ())
        self._next_times: dict[tuple[str, str], float] = {}  # by tag and slow anchor

    def process_reports(self, reports: Iterable[Report]) -> list[Report]:
        """Return those of `reports`, which are in order of time, that the receivers deliver."""
        delivered, loss_db = [], SPARSE_LOSS_DB * self._is_sparse
        for report in reports:
            if self._is_sparse and self._rng.random() >= SPARSE_DELIVERY_PROBABILITY:
                continue
            # An offset changes the RSSI that is reported, and not the receiver's range.
            rssi_dbm = [
                min(dbm - loss_db + self._offsets_db[report.anchor], MAX_VALID_RSSI_DBM)
                if dbm - loss_db >= SENSITIVITY_DBM
                else NOT_HEARD_DBM
                for dbm in report.rssi_dbm
            ]
            if max(rssi_dbm) > NOT_HEARD_DBM and self._consume_if_due(report):
                delivered.append(replace(report, rssi_dbm=rssi_dbm))
        return delivered

    def _consume_if_due(self, report: Report) -> bool:
        """Return whether the link of `report` may report now, and if so start its next interval."""
        if report.anchor in self._slow_anchors:
            if report.time < self._next_times.get(link := (report.tag, report.anchor), report.time):
                return False
            self._next_times[link] = report.time + SLOW_INTERVAL_S
        return True
