"""Tags that advertise as they move through a site."""

from collections.abc import Collection, Iterable

import numpy as np
from msgspec.structs import replace

from blepos.core.ids import format_address, normalize_anchor_id
from blepos.core.site import Site
from blepos.errors import InputError
from blepos.sim import privacy
from blepos.sim.propagation import Array, Indices, Propagation
from blepos.sim.receivers import SENSITIVITY_DBM, BleReceivers
from blepos.sim.source import ADVERTISING_INTERVAL_S, Reception, TruePosition
from blepos.sim.trajectory import Trajectory
from blepos.sim.walkers import WalkerFactory
from blepos.storage.toml import suggest_name
from firmware_protocol import NOT_HEARD_DBM

FIRST_ADDRESS = 0x1_C0DE_0000_0001
FIRST_EUI = 0x000D_6F00_C0DE_0001  # of the tags' ZigBee radios, in self mode
# Cycled over the tags; relative to the survey's tag.
GAIN_OFFSETS_DB = (0, 0, -4, 0, 0, 4, 0, 0, -8)

_MAX_FADING_GAIN_DB = 12  # a mean RSSI further below the sensitivity is never detected


class SimulatedTags:
    """A reception source of `tag_count` tags that move through `site`.

    A batch is randomly subsampled to `max_receptions`, because any more would be dropped later.
    Trajectories and advertising times depend only on `seed`, not on `anchors`.
    """

    def __init__(
        self,
        site: Site,
        tag_count: int,
        seed: int,
        max_receptions: int | None = None,
        *,
        anchors: Collection[str] = (),
        rotating: bool = False,
    ) -> None:
        self._propagation = Propagation(_restrict_anchors(anchors, site))
        self.anchors = self._propagation.anchors
        self._addresses = FIRST_ADDRESS + np.arange(tag_count)
        self.tags = [format_address(address) for address in self._addresses.tolist()]
        self.euis = [f"{FIRST_EUI + index:016x}" for index in range(tag_count)]
        walker_factory = WalkerFactory(site, seed)
        self._trajectories = [
            Trajectory(walker_factory, walker)
            for walker in walker_factory.create_walkers(tag_count)
        ]
        self._trajectory_by_id = dict(
            zip(self.tags + self.euis, self._trajectories * 2, strict=True)
        )
        self._floor_names = site.floor_names
        self._gain_offset_db = np.resize(GAIN_OFFSETS_DB, tag_count)
        self._max_receptions, self._seed, self._rotating = (
            max_receptions,
            seed,
            rotating and tag_count > 0,
        )
        self._timing_rng = np.random.default_rng(seed)
        self._next_s = self._timing_rng.uniform(0, ADVERTISING_INTERVAL_S[0], tag_count)
        self._rng = np.random.default_rng([seed, 1, list(site.anchors).index(self.anchors[0])])
        self._receivers = BleReceivers(len(self.anchors), self._rng)

    def get_trajectory(self, tag: str) -> Trajectory:
        if not (trajectory := self._trajectory_by_id.get(tag)):
            raise InputError(f"no tag {tag!r} is simulated; use one of the simulator's `tags`")
        return trajectory

    def get_true_position(self, tag: str, time_s: float) -> TruePosition:
        x, y, floor = self.get_trajectory(tag).get_position(time_s)
        return x, y, self._floor_names[floor]

    def generate_receptions(
        self, until_s: float, address_filter: Collection[int] | None
    ) -> Iterable[Reception]:
        if self._rotating:
            self._addresses[0] = privacy.get_rotating_address(until_s, self._seed)
        while len(tag := np.flatnonzero(self._next_s < until_s)):
            time_s = self._next_s.copy()
            self._next_s[tag] += self._timing_rng.uniform(*ADVERTISING_INTERVAL_S, len(tag))
            if address_filter is not None:
                tag = tag[[address in address_filter for address in self._addresses[tag].tolist()]]
            if len(tag := self._subsample_indices(tag)):
                yield from self._simulate_advertisements(tag, time_s[tag])

    def compute_rssi(self, time_s: float) -> Array:
        """Return the reciprocal RSSI without gain offsets, as tags × anchors × antennas ×
        channels.
        """
        tag = np.arange(len(self.tags))
        return self._propagation.levels_dbm(*self._get_positions(tag, np.full(len(tag), time_s)))

    def _get_positions(self, tag: Indices, time_s: Array) -> tuple[Array, Indices]:
        tag_times = zip(tag.tolist(), time_s.tolist(), strict=True)
        positions = np.array(
            [self._trajectories[index].get_position(when_s) for index, when_s in tag_times]
        )
        return positions[:, :2], positions[:, 2].astype(np.intp)

    def _simulate_advertisements(self, tag: Indices, time_s: Array) -> Iterable[Reception]:
        xy, floor = self._get_positions(tag, time_s)
        mean_dbm = self._propagation.compute_mean_rssi(xy, floor) + self._gain_offset_db[tag, None]
        in_range = np.flatnonzero(mean_dbm > SENSITIVITY_DBM - _MAX_FADING_GAIN_DB)
        row, anchor = np.divmod(self._subsample_indices(in_range), len(self.anchors))
        channels = self._receivers.get_channels(time_s[row], anchor)
        fading_db = self._propagation.compute_fading_db(xy[row], floor[row], anchor, channels)
        rssi_dbm = self._receivers.measure_rssi(mean_dbm[row, anchor, None] + fading_db)
        detected = rssi_dbm > NOT_HEARD_DBM
        columns = time_s[row], anchor, self._addresses[tag[row]], channels * detected, rssi_dbm
        reported = detected.any(axis=1)
        return map(Reception, *(column[reported].tolist() for column in columns), strict=False)

    def _subsample_indices(self, indices: Indices) -> Indices:
        if self._max_receptions is None or len(indices) <= self._max_receptions:
            return indices
        return self._rng.choice(indices, self._max_receptions, replace=False)


def _restrict_anchors(anchors: Collection[str], site: Site) -> Site:
    """Return `site` with only the `anchors` of these ids or names, or with all if it is empty."""
    positioned_anchors = {id: anchor for id, anchor in site.anchors.items() if anchor.x is not None}
    ids = {
        normalize_anchor_id(label): id
        for id, a in positioned_anchors.items()
        for label in (id, a.name or id)
    }
    for label in anchors:
        if normalize_anchor_id(label) not in ids:
            raise InputError(
                f"the site has no anchor {label!r} with x and y; "
                f"{suggest_name(label, positioned_anchors)}"
            )
    chosen = {ids[normalize_anchor_id(label)] for label in anchors} or positioned_anchors
    return replace(
        site, anchors={id: anchor for id, anchor in positioned_anchors.items() if id in chosen}
    )
