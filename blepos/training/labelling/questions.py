"""Chooses the intervals whose zone is most worth asking about."""

from typing import NamedTuple

import numpy as np

from blepos.core.site import Site
from blepos.storage.dataset import UNLABELLED, Dataset, LabelInterval
from blepos.training.labelling.posterior import ANSWER_ERROR_PROBABILITY, ZonePosterior

MIN_GAIN = 0.005  # below which a question is not worth the interruption
_QUESTION_FRAMES = 6  # so that an answer covers enough readings of a slow tag
_MIN_QUESTION_S, _MAX_QUESTION_S = 30.0, 75.0
_MIN_ANSWERABLE_FRACTION = 0.8  # of an interval in one zone; otherwise the answer is "not sure"
_VISIT_MARGIN_S = 120.0  # an interval this near to an earlier question may be in the same visit
_REPEAT_DISCOUNT = 0.5


class Question(NamedTuple):
    """An interval to ask about, with the id of its `tag`."""

    tag: str
    start: float
    end: float
    zones: list[str]  # all the named zones, likeliest first
    gain: float  # the expected decrease in the fraction of time that has the wrong zone
    suggested_zone: str | None = None  # the first of `zones`, if it is more likely than not


def rank_questions(
    site: Site, dataset: Dataset, candidates: list[LabelInterval], seed: int = 0
) -> list[Question]:
    """Return the `candidates` that have readings in `dataset`, in descending order of gain."""
    if not (posterior := ZonePosterior.from_dataset(site, dataset, seed)):
        return []
    memberships = [posterior.compute_membership(dataset, interval) for interval in candidates]
    pairs = [pair for pair in zip(candidates, memberships, strict=True) if pair[1] is not None]
    if not pairs:
        return []
    membership = np.array([fractions for _, fractions in pairs])
    gains, _ = _compute_gains(posterior, posterior.log_likelihood, membership)
    return [
        _create_question(posterior, pairs[index][0], membership[index], gains[index])
        for index in np.argsort(-gains, kind="stable")
    ]


def choose_questions(site: Site, dataset: Dataset, count: int, seed: int = 0) -> list[Question]:
    """Return up to `count` questions about the unlabelled readings of `dataset`, best first."""
    posterior = ZonePosterior.from_dataset(site, dataset, seed)
    return select_questions(posterior, dataset, count) if posterior else []


def select_questions(posterior: ZonePosterior, dataset: Dataset, count: int) -> list[Question]:
    """Return up to `count` questions that overlap neither each other nor an earlier answer.

    Each is chosen as if those before it had received their likeliest answers.
    """
    windows = _CandidateWindows(posterior, dataset)
    for answer in posterior.answers:
        windows.exclude_interval(answer.interval)
    log_likelihood, questions = posterior.log_likelihood.copy(), list[Question]()
    while len(questions) < count and len(rows := windows.select_representatives()):
        membership = windows.membership[rows]
        gains, likeliest_zones = _compute_gains(posterior, log_likelihood, membership)
        best = gains.argmax()
        interval = windows.get_interval(rows[best])
        questions.append(_create_question(posterior, interval, membership[best], gains[best]))
        log_likelihood[:, likeliest_zones[best]] += posterior.answer_log_ratio * membership[best]
        windows.exclude_interval(interval)
    return questions


class _CandidateWindows:
    """Every interval of unlabelled frames that is just long enough to be recalled."""

    def __init__(self, posterior: ZonePosterior, dataset: Dataset) -> None:
        frames, clusters = posterior.frames, posterior.clusters
        length_s = (_QUESTION_FRAMES * frames.duration_s).clip(_MIN_QUESTION_S, _MAX_QUESTION_S)
        length = np.ceil(length_s / frames.duration_s - 1e-6).astype(int)
        first = np.arange(len(length))
        run_end = frames.run.searchsorted(frames.run, "right")
        labelled_count = np.r_[0, (posterior.frame_zone != UNLABELLED).cumsum()]
        stop = np.minimum(first + length, run_end)
        is_valid = (stop == first + length) & (labelled_count[stop] == labelled_count[first])
        first, stop, margin = first[is_valid], stop[is_valid], length[is_valid] // 2
        self._tag_ids, self._tag = dataset.tag_ids, frames.tag[first]
        self._start, self._end = frames.start[first], frames.end[stop - 1]

        cumulative = np.pad(clusters.membership, [(1, 0), (0, 0)]).cumsum(axis=0, dtype=float)

        def compute_mean(first: np.ndarray, stop: np.ndarray) -> np.ndarray:
            total = (cumulative[stop] - cumulative[first]).astype(np.float32)
            mean: np.ndarray = total.clip(0) / (stop - first).astype(np.float32)[:, None]
            return mean

        self.membership = compute_mean(first, stop)
        context = compute_mean((first - margin).clip(0), (stop + margin).clip(max=len(length)))
        # The probability that the window and the frames around it are in one zone.
        similarity = clusters.same_zone_probability.astype(np.float32)
        self._quality = (self.membership @ similarity * context).sum(axis=1) ** 4

    def get_interval(self, row: int) -> LabelInterval:
        """Return the interval of the window at `row`."""
        tag = self._tag_ids[self._tag[row]]
        return LabelInterval(tag, float(self._start[row]), float(self._end[row]), None)

    def exclude_interval(self, interval: LabelInterval) -> None:
        """Exclude the windows that overlap `interval`, and prefer other visits to its own."""
        is_own = self._tag == self._tag_ids.index(interval.tag)
        gap_s = np.maximum(self._start - interval.end, interval.start - self._end)
        self._quality[is_own & (gap_s < _VISIT_MARGIN_S)] *= _REPEAT_DISCOUNT**2
        self._quality[is_own & (gap_s < 0)] = 0

    def select_representatives(self) -> np.ndarray:
        """Return the rows of the best remaining window of each cluster."""
        (rows,) = self._quality.nonzero()
        if len(rows):
            scores = self.membership[rows] * self._quality[rows, None]
            rows = rows[np.unique(scores.argmax(axis=0))]
        return rows


def _compute_gains(
    posterior: ZonePosterior, log_likelihood: np.ndarray, membership: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the gain and the likeliest answer of each row of `membership`, intervals × clusters.

    The gain is the expected decrease in Σₖ wₖ (1 − Σ_z p(zₖ = z)²), the error of a zone drawn from
    the posterior, where wₖ is cluster k's fraction of the time. For the answers a, that is

        Σₖ wₖ Σ_z Σₐ cov(answer = a, zₖ = z)² / p(answer = a)

    Unlike the error of the likeliest zone, this values a second opinion, and most where two answers
    contradict each other. Each "not sure" about similar readings reduces it.
    """
    indicators = posterior.sample_indicators(log_likelihood)
    sample_count, _, zone_count = indicators.shape
    is_answer = membership.astype(np.float32) @ indicators >= _MIN_ANSWERABLE_FRACTION
    is_answerable = is_answer.any(axis=2, keepdims=True)
    error_probability = np.float32(ANSWER_ERROR_PROBABILITY)
    answer = (1 - error_probability) * is_answer + error_probability / zone_count * is_answerable
    answer_probability = answer.mean(axis=0)  # intervals × zones
    centred = (indicators - indicators.mean(axis=0)).reshape(sample_count, -1)
    duration_s = posterior.clusters.duration_s
    weight = (duration_s / duration_s.sum()).repeat(zone_count)
    gains = np.zeros(len(membership))
    for index, probability in enumerate(answer_probability):
        (zones,) = is_answer[:, index].any(axis=0).nonzero()
        covariance = answer[:, index, zones].T @ centred / sample_count
        gains[index] = (covariance**2 @ weight / probability[zones]).sum()
    similarity = membership @ posterior.clusters.same_zone_probability
    gains *= (similarity * membership).sum(axis=1)
    for earlier in posterior.answers:
        if earlier.zone_index == UNLABELLED:
            gains *= 1 - _REPEAT_DISCOUNT * similarity @ earlier.membership
    return gains, answer_probability.argmax(axis=1)


def _create_question(
    posterior: ZonePosterior, interval: LabelInterval, membership: np.ndarray, gain: float
) -> Question:
    names = posterior.zones.names
    probability = membership @ posterior.probability[:, : len(names)]
    zones = [names[index] for index in np.argsort(-probability, kind="stable")]
    suggested_zone = zones[0] if probability.max(initial=0) > 0.5 else None
    return Question(interval.tag, interval.start, interval.end, zones, float(gain), suggested_zone)
