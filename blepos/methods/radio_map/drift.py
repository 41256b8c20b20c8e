"""Detects anchors whose RSSI has drifted from the survey, using tags at unknown positions.

One fingerprint cannot distinguish an anchor offset from a different tag position or gain. But an
offset is the same everywhere and the map's errors are not, so evidence is summed over positions.
Each position counts once, however long a tag remains there.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from msgspec import Struct

from blepos.core.method import DRIFT_ALARM_DB, AnchorOffset, Calibration, SuspectAnchors
from blepos.estimation.anchor_change import Hypothesis, find_contenders
from blepos.methods.radio_map.anchor_change import OFFSETS_DB, PAIR_OFFSETS_DB, score_anchor_changes
from blepos.methods.radio_map.fingerprint import Fingerprints
from blepos.methods.radio_map.grid import FLOOR_SEPARATION_M
from blepos.methods.radio_map.locator import Locator
from blepos.methods.radio_map.model import RadioMapModel
from blepos.methods.radio_map.summary import MapEstimate
from blepos.methods.radio_map.track import Track

_IS_ALARM_OFFSET = np.abs(OFFSETS_DB) >= DRIFT_ALARM_DB
_MIN_UNCHANGED_ANCHORS = 3  # with fewer, the changed pair is not identifiable


class DriftParameters(Struct, frozen=True):
    """The sampling and the thresholds of `DriftDetector`."""

    position_bin_m: float = 2.0
    max_observations: int = 6  # fingerprints scored between two evaluations
    normal_offset_std_db: float = 1.5  # an anchor's day-to-day variation
    min_positions: int = 8  # per anchor and per pair
    max_positions: int = 24
    # Of the oldest and newest position; below 1 because the map's errors are spatially correlated.
    position_weights: tuple[float, float] = 0.35, 0.7
    min_log_odds: float = 5.0  # summed over positions
    min_margin: float = 3.0  # in log-odds over every other hypothesis, to attribute a change
    pair_penalty: float = 2.0  # in log-odds: two anchors change less often than one
    same_map_tolerance_db: float = 2.0  # a new survey that differs by more has absorbed the drift
    # A position is at the edge if the centroid of the surveyed cells around it is off centre.
    edge_radius_m: float = 3.0
    max_centroid_offset_m: float = 0.5
    min_inside_fraction: float = 0.4  # of a tag's recent positions
    recent_position_count: int = 4


@dataclass(slots=True)
class DriftSampler:
    """Selects one tag's positions for drift detection.

    Tags outside the site are often estimated at its edge, so tags that are mostly there are
    rejected.
    """

    _last_position: tuple[float, float] = (math.inf, math.inf)
    _inside_fraction: float = 0.0

    def has_moved(self, track: Track, parameters: DriftParameters) -> bool:
        """Return whether `track` has moved by a position bin since this last returned True."""
        position = track.x, track.y
        if has_moved := math.dist(position, self._last_position) >= parameters.position_bin_m:
            self._last_position = position
        return has_moved

    def accept_sample(self, inside: bool, parameters: DriftParameters) -> bool:
        """Record `inside`, and return whether this and enough recent positions are inside."""
        self._inside_fraction += (inside - self._inside_fraction) / parameters.recent_position_count
        return inside and self._inside_fraction > parameters.min_inside_fraction


class DriftDetector:
    """Estimates anchor offsets and swaps, and writes them to `calibration`.

    An offset of alarm size is reported only once it is confirmed. Until then, the most likely small
    offset is reported.
    """

    def __init__(
        self,
        model: RadioMapModel,
        locator: Locator,
        calibration: Calibration,
        parameters: DriftParameters,
    ) -> None:
        self._parameters = parameters
        self._position_weights = np.linspace(*parameters.position_weights, parameters.max_positions)
        self._normal_log_prior = -((OFFSETS_DB / parameters.normal_offset_std_db) ** 2) / 2
        self._model, self._locator, self._calibration = model, locator, calibration
        self._index = {key: index for index, key in enumerate(model.anchors)}
        mean_dbm = model.radio.rssi_dbm[: model.grid.surveyed_count].mean(axis=0, dtype=float)
        self._mean_dbm: dict[str, float] = dict(zip(model.anchors, mean_dbm.tolist(), strict=True))
        # For each anchor and each pair: the log-likelihoods at each position, oldest first.
        self._evidence: dict[tuple[str, ...], dict[tuple[int, ...], np.ndarray]] = {}
        self._observation_count = 0
        self._can_identify_pairs = len(model.anchors) - 2 >= _MIN_UNCHANGED_ANCHORS
        self._offsets_db = {
            key: offset.db
            for key, offset in calibration.drift.items()
            if self._is_map_unchanged(key, offset.model_dbm)
        }
        self._suspects: SuspectAnchors | None = None
        self._update_calibration()

    def adopt_state(self, previous: Self) -> None:
        """Copy the evidence of `previous` for the anchors whose map is unchanged."""
        unchanged_keys = {
            key for key, dbm in previous._mean_dbm.items() if self._is_map_unchanged(key, dbm)
        }
        self._observation_count = previous._observation_count
        if previous._suspects and not np.array_equal(
            previous._model.radio.rssi_dbm, self._model.radio.rssi_dbm
        ):
            return  # the new model may include the change; swapped anchors have similar means
        self._evidence = {
            keys: by_position
            for keys, by_position in previous._evidence.items()
            if unchanged_keys >= {*keys}
        }
        if previous._suspects and unchanged_keys >= {*previous._suspects.anchors}:
            self._suspects = previous._suspects
            self._update_calibration()

    def correct_fingerprints(self, fingerprints: Fingerprints) -> Fingerprints:
        """Return `fingerprints` with the confirmed offsets and swap undone."""
        if self._confirmed_keys:
            fingerprints = fingerprints.subtract_offset(self._confirmed_offsets_db)
        if self._suspects and self._suspects.swapped:
            order, pair = (
                np.arange(len(self._index)),
                [self._index[key] for key in self._suspects.anchors],
            )
            order[pair] = pair[::-1]
            fingerprints = Fingerprints(*(column[:, order] for column in fingerprints))
        return fingerprints

    def add_observation(
        self,
        sampler: DriftSampler,
        track: Track,
        estimate: MapEstimate,
        fingerprints: Fingerprints,
        row: int,
    ) -> None:
        """Add the evidence of `row` of the uncorrected `fingerprints`, if `sampler` accepts it.

        `estimate` is that row's, and `track` is its tag's.
        """
        parameters, grid, patches = self._parameters, self._model.grid, self._model.patches
        has_moved = sampler.has_moved(track, parameters)
        if not has_moved or self._observation_count >= parameters.max_observations:
            return
        self._observation_count += 1
        point = estimate.x, estimate.y, estimate.floor * FLOOR_SEPARATION_M
        offset_m = grid.compute_centroid_offset_m(np.array(point), parameters.edge_radius_m)
        if not sampler.accept_sample(offset_m <= parameters.max_centroid_offset_m, parameters):
            return
        patch = self._locator.patches.get_patch(patches.patch_of_cell.item(grid.find_cell(*point)))
        (cells,) = (patches.cells[patch.index] < grid.surveyed_count).nonzero()
        if not len(cells):
            return
        offsets_db = self._confirmed_offsets_db
        fingerprint = fingerprints.select_rows(slice(row, row + 1)).subtract_offset(offsets_db)
        residuals = self._locator.likelihood.compute_residuals(patch.map, fingerprint, cells)
        scores = score_anchor_changes(residuals, patch.prior[cells], offsets_db)
        position_bin = tuple(round(metres / parameters.position_bin_m) for metres in point)
        for anchors, log_likelihoods in scores.items():
            keys = tuple(sorted(self._model.anchors[anchor] for anchor in anchors))
            by_position = self._evidence.setdefault(keys, {})
            by_position.pop(position_bin, None)
            by_position[position_bin] = log_likelihoods
            if len(by_position) > parameters.max_positions:
                del by_position[next(iter(by_position))]

    def evaluate_hypotheses(self) -> None:
        """Test the accumulated evidence, and publish the result.

        Only the best hypothesis is accepted, because one changed anchor biases its neighbours.
        """
        if not self._observation_count:
            return
        self._observation_count, previously_confirmed = 0, self._confirmed_keys
        contenders = find_contenders(self._score_hypotheses(), self._parameters.min_margin)
        self._suspects = None
        if (
            contenders
            and contenders[0].log_odds > self._parameters.min_log_odds
            and previously_confirmed <= self._get_alarm_keys()
        ):
            self._accept_hypothesis(contenders[0], contenders)
        self._update_calibration()
        # The other evidence assumed the old offsets.
        if self._confirmed_keys != previously_confirmed:
            self._evidence = {
                k: by_position
                for k, by_position in self._evidence.items()
                if k in {*zip(self._confirmed_keys)}
            }
            self._offsets_db = {key: self._offsets_db[key] for key in self._confirmed_keys}
            self._update_calibration()

    def _score_hypotheses(self) -> Iterator[Hypothesis[str]]:
        """Yield the hypotheses of unconfirmed changes, and update each anchor's offset."""
        for keys, by_position in self._evidence.items():
            if len(by_position) < self._parameters.min_positions:
                continue
            log_likelihoods = self._position_weights[-len(by_position) :] @ [*by_position.values()]
            if len(keys) == 2:
                # Compare with single changes, or one changed anchor would implicate a neighbour.
                pair_scores, simpler_scores = (
                    log_likelihoods[: len(PAIR_OFFSETS_DB) + 1],
                    log_likelihoods[len(PAIR_OFFSETS_DB) + 1 :],
                )
                alternative_score = (
                    simpler_scores.max() if self._can_identify_pairs else simpler_scores[-1]
                )
                *shifted, swapped = (
                    pair_scores - (alternative_score + self._parameters.pair_penalty)
                ).tolist()
                yield Hypothesis("swapped", keys, log_odds=swapped)
                if not self._confirmed_keys.issuperset(keys):
                    best = max(shifted)
                    offset_db = PAIR_OFFSETS_DB.item(shifted.index(best))
                    yield Hypothesis("shifted", keys, offset_db, best)
                continue
            log_odds = float(
                log_likelihoods[_IS_ALARM_OFFSET].max()
                - (log_likelihoods + self._normal_log_prior).max()
            )
            if keys[0] in self._confirmed_keys and log_odds > 0:
                self._offsets_db[keys[0]] = _compute_mean_offset_db(
                    log_likelihoods, _IS_ALARM_OFFSET
                )
            else:
                self._offsets_db[keys[0]] = _compute_mean_offset_db(
                    log_likelihoods, ~_IS_ALARM_OFFSET
                )
                offset_db = _compute_mean_offset_db(log_likelihoods, _IS_ALARM_OFFSET)
                yield Hypothesis("shifted", keys, offset_db, log_odds)

    def _accept_hypothesis(self, best: Hypothesis[str], contenders: list[Hypothesis[str]]) -> None:
        """Apply `best`, or mark suspects if it is ambiguous. `contenders` includes `best`."""
        suspects = {key for hypothesis in contenders for key in hypothesis.anchors}
        is_pair = len(best.anchors) == 2
        if best.kind == "shifted" and is_pair and not self._can_identify_pairs:
            self._mark_suspects({*self._index}, swapped=False)
        elif len(contenders) > 1:
            if (
                best.log_odds > 2 * self._parameters.min_log_odds
            ):  # otherwise wait for more positions
                self._mark_suspects(suspects, swapped=False)
        elif best.kind == "swapped":
            self._mark_suspects(suspects, swapped=True)
        else:
            self._offsets_db |= dict.fromkeys(best.anchors, best.offset_db)
            # Each was scored assuming that the other was unchanged.
            for key in best.anchors * is_pair:
                self._evidence.pop((key,), None)

    def _mark_suspects(self, keys: set[str], swapped: bool) -> None:
        self._suspects = SuspectAnchors(sorted(keys), swapped)
        self._offsets_db = {key: db for key, db in self._offsets_db.items() if key not in keys}

    def _get_alarm_keys(self) -> set[str]:
        return {key for key, db in self._offsets_db.items() if abs(db) >= DRIFT_ALARM_DB}

    def _update_calibration(self) -> None:
        self._confirmed_keys = self._get_alarm_keys()
        self._confirmed_offsets_db = np.zeros(len(self._index), np.float32)
        for key in self._confirmed_keys:
            self._confirmed_offsets_db[self._index[key]] = self._offsets_db[key]
        drift = {key: AnchorOffset(db, self._mean_dbm[key]) for key, db in self._offsets_db.items()}
        self._calibration.drift, self._calibration.suspects = drift, self._suspects

    def _is_map_unchanged(self, key: str, mean_dbm: float) -> bool:
        return (
            abs(self._mean_dbm.get(key, math.inf) - mean_dbm)
            <= self._parameters.same_map_tolerance_db
        )


def _compute_mean_offset_db(log_likelihoods: np.ndarray, offset_mask: np.ndarray) -> float:
    """Return the mean of the offsets in `offset_mask`, weighted by `log_likelihoods`."""
    weights = np.exp((log_likelihoods := log_likelihoods[offset_mask]) - log_likelihoods.max())
    return float(weights.dot(OFFSETS_DB[offset_mask]) / weights.sum())
