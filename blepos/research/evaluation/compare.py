"""Parallel evaluation of every method on every trial."""

import io
import pickle
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from joblib import Parallel, delayed, effective_n_jobs, wrap_non_picklable_objects
from msgspec import structs

from blepos.core.records import ELSEWHERE
from blepos.core.site import Site
from blepos.errors import InputError
from blepos.methods.radio_map.grid import FLOOR_SEPARATION_M
from blepos.research.evaluation.outcome import Outcome, ZoneResults
from blepos.research.evaluation.search import ParameterSearch
from blepos.research.evaluation.trial import Trial
from blepos.research.evaluation.zone_score import ZoneScore
from blepos.research.methods.base import DEFAULT_WINDOW_S, Estimates, Locate, Method
from blepos.research.methods.recording import Moments, compute_mean_rssi, mark_changes
from blepos.research.methods.served import ServedModel
from blepos.storage.model_file import write_model
from blepos.storage.survey.zones import find_zone_names


class Comparison(NamedTuple):
    """The outcomes of the methods that ran, and the reasons why the others were skipped."""

    outcomes: list[Outcome]
    skip_reasons: dict[str, str]  # by method name: why it cannot run on this data

    def describe_skipped_methods(self) -> Iterator[str]:
        for reason in dict.fromkeys(self.skip_reasons.values()):
            names = (name for name in self.skip_reasons if self.skip_reasons[name] == reason)
            yield f"{', '.join(names)} cannot run: {reason}"


class _TrialResult(NamedTuple):
    estimates: Estimates
    train_s: float
    locate_s: float
    model_bytes: int
    parameters: dict[str, object]


def compare_methods(
    site: Site,
    methods: Mapping[str, Method | ServedModel],
    trials: list[Trial],
    search: ParameterSearch | None = None,
    seed: int = 0,
    jobs: int = -1,
    progress: Callable[[range], Iterable[int]] = iter,
) -> Comparison:
    """Train and test each of `methods` on each of `trials`, using `jobs` processes.

    A `Served` method is already trained and is only queried. If `search` is given, it selects each
    method's parameters on the training data.
    """
    tasks = [
        delayed(_run_trial)(method, site, trial, search, seed)
        for method in methods.values()
        for trial in trials
    ]
    parallel = Parallel(
        min(effective_n_jobs(jobs), len(tasks)), return_as="generator", batch_size=1
    )
    results = [
        result for _, result in zip(progress(range(len(tasks))), parallel(tasks), strict=True)
    ]

    moments = [trial.moments for trial in trials]
    truth, time_s = np.vstack([m.truth for m in moments]), np.hstack([m.time for m in moments])
    rssi_dbm = np.vstack(
        [m.aggregate_readings(compute_mean_rssi, DEFAULT_WINDOW_S) for m in moments]
    )
    true_zone = np.hstack([m.recording.get_zone_names(site)[m.stop] for m in moments])
    order, run = _sort_moments_by_time(moments)
    comparison = Comparison([], {})
    for method_index, name in enumerate(methods):
        folds = results[method_index * len(trials) : (method_index + 1) * len(trials)]
        if skip_reason := next((fold for fold in folds if isinstance(fold, str)), None):
            comparison.skip_reasons[name] = skip_reason
            continue
        fold_estimates, train_s, locate_s, model_bytes, parameters = zip(*folds, strict=True)
        points, radius_m, zone, probability = map(np.concatenate, zip(*fold_estimates, strict=True))
        floor = np.rint(points[:, 2] / FLOOR_SEPARATION_M).clip(0, len(site.floor_names) - 1)
        estimate, zone_results = np.column_stack([points[:, :2], floor]), None
        if (true_zone != ELSEWHERE).any():
            zone = zone if zone.astype(bool).any() else _find_zone_names(site, estimate)
            score = ZoneScore.from_estimates(
                run, *(c[order] for c in (time_s, true_zone, zone, probability))
            )
            zone_results = ZoneResults(true_zone, zone, probability, score)
        outcome = Outcome(
            method=name,
            truth=truth,
            estimate=estimate,
            radius_m=radius_m,
            level_dbm=rssi_dbm,
            train_s=float(np.mean(train_s)),
            model_bytes=max(model_bytes),
            position_s=sum(locate_s) / len(truth),
            parameters=list(parameters),
            time=time_s,
            named=zone_results,
        )
        comparison.outcomes.append(outcome)
    return comparison


def _sort_moments_by_time(folds: list[Moments]) -> tuple[np.ndarray, np.ndarray]:
    """Return the order that joins the moments of `folds` into whole runs, and their run indices.

    A run that several folds test appears once per fold.
    """
    clock, run = np.hstack([m.clock for m in folds]), np.hstack([m.run for m in folds])
    by_clock = clock.argsort(kind="stable")
    repeat = np.arange(len(clock)) - np.searchsorted(clock[by_clock], clock[by_clock])
    order = by_clock[repeat.argsort(kind="stable")]
    return order, (mark_changes(run[order]) | mark_changes(np.sort(repeat))).cumsum()


def _find_zone_names(site: Site, points: np.ndarray) -> np.ndarray:
    """Return the zone name of each of `points`, or None where there is no estimate."""
    zone = np.array([name or ELSEWHERE for name in find_zone_names(site, points)], object)
    zone[np.isnan(points[:, 0])] = None
    return zone


def _run_trial(
    method: Method | ServedModel,
    site: Site,
    trial: Trial,
    search: ParameterSearch | None,
    seed: int,
) -> _TrialResult | str:
    """Train and test `method` on `trial`. Return the result, or the reason why it cannot run."""
    start_cpu_s = time.process_time()
    try:
        with warnings.catch_warnings():
            # Warnings about a network that reaches its last epoch, and classes with few samples.
            warnings.filterwarnings("ignore", category=UserWarning, module="sklearn")
            if isinstance(method, ServedModel):
                locate: Locate = method
                parameters = {}
            elif method.needs_coordinates and not trial.training.has_coordinates:
                return "it learns from an x and a y, and the survey has only zones"
            else:
                method = (
                    search.select_best(method, site, trial.training, seed) if search else method
                )
                locate, parameters = method.fit(site, trial.training, seed), structs.asdict(method)
    except InputError as error:
        return str(error)
    trained_cpu_s = time.process_time()
    estimates = Estimates.from_result(locate(trial.moments))
    locate_s = time.process_time() - trained_cpu_s
    return _TrialResult(
        estimates, trained_cpu_s - start_cpu_s, locate_s, _measure_model_size(locate), parameters
    )


def _measure_model_size(locate: Locate) -> int:
    """Return the size in bytes of the model file, or of the pickled `locate` if it has none."""
    if not isinstance(locate, ServedModel):
        return len(pickle.dumps(wrap_non_picklable_objects(locate)))
    write_model(locate.model, file := io.BytesIO())
    return file.tell()
