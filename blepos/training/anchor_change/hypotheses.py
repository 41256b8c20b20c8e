"""Tests hypotheses about how the anchors changed between two sets of segments.

Each hypothesis defines a correction. Its log-odds are the resulting increase in the likelihood of
the later segments under the density of the earlier ones, summed over positions.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from blepos.estimation.anchor_change import Hypothesis
from blepos.estimation.gain import estimate_gains_db
from blepos.training.anchor_change.density import RssiDensity, RssiMarginals, mark_missed_detections
from blepos.training.anchor_change.segments import StationarySegments

MIN_POSITIONS = 10.0  # both before and after a change
MIN_LOG_ODDS = 12.0  # summed over all positions
_MAX_POSITION_LOG_ODDS = 5.0
_MIN_MEAN_LOG_ODDS = 0.35  # otherwise a week of data would confirm the smallest model error
_SHADOWING_STD_DB = 2.0  # common to all anchors
_GAIN_PERIOD_S = 3 * 3600.0  # a tag's gain is assumed constant for this long
_NEW_POSITION_PRIOR = 0.05
# The RMS residual of an inlier, and the inlier fraction required after a correction. The fraction
# is higher for "moved", because omitting an anchor improves any fit.
_INLIER_RMS_DB, _MIN_INLIER_FRACTION = 4.0, {"swapped": 0.6, "shifted": 0.6, "moved": 0.75}
_OUTSIDE_QUANTILE = 0.1  # a tag is outside if its strongest RSSI is below this quantile
_MIN_OFFSET_DB = 5.0  # as estimated, which is too low where weak packets are lost
_OVER_RELAXATION_FACTOR = 1.5  # scales each offset update, as the matched kernels absorb part of it
_CANDIDATE_ANCHOR_COUNT = 5
_OFFSET_REFINEMENTS = 3  # of the best hypothesis, whose offset converges slowly


@dataclass
class _Fit:
    log_likelihood: np.ndarray  # per segment
    gain_db: np.ndarray  # per segment
    offset_db: np.ndarray  # per anchor
    is_inlier: np.ndarray  # whether each segment closely matches an earlier one


class ChangeTest:
    """Compares the `later` segments with the `earlier` ones.

    With `estimate_time`, the change may have occurred at any time during `later`.
    """

    def __init__(
        self, earlier: StationarySegments, later: StationarySegments, estimate_time: bool = False
    ) -> None:
        self._density, self._estimate_time = (density := RssiDensity(earlier)), estimate_time
        # A tag's gain also changes, with its battery and how it is carried.
        gain_periods = np.unique(
            np.c_[later.tag, later.start_time // _GAIN_PERIOD_S], axis=0, return_inverse=True
        )[1]
        segments = mark_missed_detections(later)._replace(tag=gain_periods)
        self._anchors = np.arange(segments.rssi_dbm.shape[1])
        self._segments, self._weight = segments, segments.compute_weights()
        strongest_dbm = (
            np.nanmax(segments.rssi_dbm, axis=1) - self._fit_gains(segments.rssi_dbm).gain_db
        )
        is_inside = strongest_dbm > np.quantile(density.rssi_dbm.max(axis=1), _OUTSIDE_QUANTILE)
        self._weight = self._weight * is_inside
        self._null_fit = self._fit_gains(segments.rssi_dbm)

    def rank_hypotheses(self) -> list[Hypothesis[int]]:
        """Return the accepted hypotheses, in descending order of log-odds."""
        accepted = filter(None, map(self._evaluate_hypothesis, self._generate_hypotheses()))
        results = sorted(accepted, key=lambda hypothesis: -hypothesis.log_odds)
        for _ in range(_OFFSET_REFINEMENTS if results and results[0].offset_db else 0):
            results[0] = self._evaluate_hypothesis(results[0]) or results[0]
        return results

    def _generate_hypotheses(self) -> Iterator[Hypothesis[int]]:
        """Yield moves, swaps and offsets of the candidate anchors, and one offset of a group."""
        rssi_dbm = self._segments.rssi_dbm
        moves = [Hypothesis("moved", (anchor,)) for anchor in self._anchors.tolist()]
        moves.sort(
            key=lambda move: -self._weight @ self._fit_hypothesis(move, iterations=0).log_likelihood
        )
        yield from moves[:_CANDIDATE_ANCHOR_COUNT]
        candidates = sorted(move.anchors[0] for move in moves[:_CANDIDATE_ANCHOR_COUNT])
        yield from (Hypothesis("swapped", pair) for pair in combinations(candidates, 2))
        for anchor in candidates:
            yield from (
                Hypothesis("shifted", (anchor,), initial_offset_db)
                for initial_offset_db in (-10.0, 10.0)
            )
        offset_db = self._fit_gains(rssi_dbm, np.eye(len(self._anchors)), iterations=8).offset_db
        order = offset_db.argsort()
        split_index = int(np.diff(offset_db[order]).argmax()) + 1
        minority, majority = sorted((order[:split_index], order[split_index:]), key=len)
        if len(minority) > 1:
            initial_offset_db = offset_db[minority].mean() - offset_db[majority].mean()
            yield Hypothesis("shifted", tuple(sorted(minority.tolist())), float(initial_offset_db))

    def validate_hypothesis(self, hypothesis: Hypothesis[int], min_log_odds: float) -> bool:
        """Return whether the log-odds reach `min_log_odds` and the inlier fraction its
        threshold.
        """
        log_odds, fit = self.compute_log_odds(hypothesis)
        weight = self._segments.compute_weights()
        inlier_fraction = weight @ fit.is_inlier / weight.sum()
        return bool(
            log_odds.sum() >= min_log_odds
            and inlier_fraction >= _MIN_INLIER_FRACTION[hypothesis.kind]
        )

    def compute_log_odds(self, hypothesis: Hypothesis[int]) -> tuple[np.ndarray, _Fit]:
        """Return each segment's weighted log-odds of `hypothesis` against no change, and the
        fit.
        """
        fit = self._fit_hypothesis(hypothesis)
        return self._weight * (fit.log_likelihood - self._null_fit.log_likelihood).clip(
            -_MAX_POSITION_LOG_ODDS, _MAX_POSITION_LOG_ODDS
        ), fit

    def _evaluate_hypothesis(self, hypothesis: Hypothesis[int]) -> Hypothesis[int] | None:
        """Return `hypothesis` with its evidence, or None if it is rejected."""
        log_odds, fit = self.compute_log_odds(hypothesis)
        if hypothesis.kind == "shifted":
            hypothesis = hypothesis._replace(
                offset_db=hypothesis.offset_db + float(fit.offset_db[hypothesis.anchors[0]])
            )
            if abs(hypothesis.offset_db) < _MIN_OFFSET_DB:
                return None
        suffix_sums = (log_odds - self._weight * _MIN_MEAN_LOG_ODDS / 2)[::-1].cumsum()[::-1]
        change_index = int(suffix_sums.argmax()) if self._estimate_time else 0
        log_odds, weight = log_odds[change_index:], self._weight[change_index:]
        if weight.sum() < MIN_POSITIONS or log_odds.sum() < max(
            MIN_LOG_ODDS, _MIN_MEAN_LOG_ODDS * weight.sum()
        ):
            return None
        # A newly visited zone also resembles a change, so require support from outside any one
        # anchor's area.
        strongest_anchor = np.nanargmax(self._segments.rssi_dbm[change_index:], axis=1)
        if log_odds.sum() - np.bincount(strongest_anchor, log_odds).max() < MIN_LOG_ODDS / 3:
            return None
        gain_db = float(np.average(fit.gain_db[change_index:], weights=weight))
        change_time = float(self._segments.start_time[change_index])
        return hypothesis._replace(
            log_odds=float(log_odds.sum()), change_time=change_time, gain_db=gain_db
        )

    def _fit_hypothesis(self, hypothesis: Hypothesis[int], iterations: int = 4) -> _Fit:
        """Return the fit of the later segments after the correction for `hypothesis`."""
        rssi_dbm, anchors = self._segments.rssi_dbm.copy(), list(hypothesis.anchors)
        if hypothesis.kind == "swapped":
            rssi_dbm[:, anchors] = rssi_dbm[:, anchors[::-1]]
            return self._fit_gains(rssi_dbm, iterations=iterations)
        if hypothesis.kind == "shifted":
            rssi_dbm[:, anchors] -= hypothesis.offset_db
            return self._fit_gains(rssi_dbm, np.isin(self._anchors, anchors)[None], iterations)
        # A moved anchor's RSSI is modelled as independent of the others.
        anchor_dbm = rssi_dbm[:, anchors] - self._null_fit.gain_db[:, None]
        rssi_dbm[:, anchors] = np.nan
        fit = self._fit_gains(rssi_dbm, gain_db=self._null_fit.gain_db, iterations=0)
        marginals = RssiMarginals.from_rssi(np.r_[anchor_dbm, self._density.raw_dbm[:, anchors]])
        fit.log_likelihood += marginals.compute_log_likelihood(anchor_dbm)
        return fit

    def _fit_gains(
        self,
        rssi_dbm: np.ndarray,
        groups: np.ndarray | None = None,
        iterations: int = 4,
        gain_db: np.ndarray | None = None,
    ) -> _Fit:
        """Estimate each tag's gain and an offset for each of the anchor `groups`, and score the
        fit.
        """
        density, tag, offset_db = self._density, self._segments.tag, np.zeros(len(self._anchors))
        gain_db = np.zeros(len(tag)) if gain_db is None else gain_db
        weight = self._weight[:, None] * np.isfinite(rssi_dbm)
        for iteration in range(iterations):
            # Annealed, for faster convergence.
            shadowing_std_db = _SHADOWING_STD_DB * (iterations - iteration)
            residual_db = density.score_samples(
                rssi_dbm - gain_db[:, None] - offset_db, shadowing_std_db
            )[1]
            residual_db = np.nan_to_num(residual_db, neginf=0)
            residual_sum_db = (weight * residual_db).sum(axis=1)
            step_db = estimate_gains_db(tag, residual_sum_db, weight.sum(axis=1), 1)[tag]
            gain_db = gain_db + step_db
            if groups is not None:
                anchor_residual_db = (weight * (residual_db - step_db[:, None])).sum(axis=0)
                offset_db += (
                    _OVER_RELAXATION_FACTOR
                    * (groups @ anchor_residual_db / (groups @ weight.sum(axis=0) + 1))
                    @ groups
                )
        rssi_dbm = rssi_dbm - gain_db[:, None] - offset_db
        log_known_position, residual_db = density.score_samples(rssi_dbm, _SHADOWING_STD_DB)
        log_known_position += np.log(1 - _NEW_POSITION_PRIOR)
        detected = np.isfinite(residual_db)
        is_inlier = (residual_db**2).sum(
            axis=1, where=detected
        ) <= _INLIER_RMS_DB**2 * detected.sum(axis=1)
        log_new_position = density.marginals.compute_log_likelihood(rssi_dbm) + np.log(
            _NEW_POSITION_PRIOR
        )
        return _Fit(
            np.logaddexp(log_known_position, log_new_position), gain_db, offset_db, is_inlier
        )
