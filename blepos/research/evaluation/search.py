"""The five-fold parameter search of Polak et al. (2021). It uses only training readings."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from msgspec import structs
from sklearn.model_selection import ParameterGrid

from blepos.core.settings import Settings
from blepos.core.site import Site
from blepos.errors import InputError
from blepos.research.evaluation.splits import select_inner_split
from blepos.research.evaluation.trial import Trial, build_trials
from blepos.research.methods.base import Estimates, Method
from blepos.research.methods.recording import Recording

FOLD_COUNT = 5


@dataclass(frozen=True)
class ParameterSearch:
    """A cross-validated grid search over `Method.grid`."""

    split: str | None
    fixed_parameters: Collection[str] = ()  # parameters that the user has set

    def select_best(self, method: Method, site: Site, training: Recording, seed: int) -> Method:
        """Return `method` with the parameters that have the lowest mean error on `training`."""
        grid = {
            name: list(grid_values)
            for name, grid_values in method.grid.items()
            if name not in self.fixed_parameters
        }
        if not grid:
            return method
        fold = select_inner_split(self.split, training)(training, FOLD_COUNT, seed)
        if fold.min() == fold.max():
            raise InputError("too few readings are left to search; survey longer at each place")
        trials = build_trials(training, fold, Settings().interval_s)
        candidates = (structs.replace(method, **values) for values in ParameterGrid(grid))
        return min(
            candidates, key=lambda candidate: _compute_mean_error_m(candidate, site, trials, seed)
        )


def _compute_mean_error_m(method: Method, site: Site, trials: list[Trial], seed: int) -> float:
    """Return the mean error of `method` over `trials`.

    A missing estimate is scored as the survey's centroid, so that abstaining cannot win.
    """
    errors_m = []
    for trial in trials:
        estimated_points = Estimates.from_result(
            method.fit(site, trial.training, seed)(trial.moments)
        ).points
        centroid = trial.training.group_survey_points(1.0)[0].mean(axis=0)
        offset_m = (
            np.where(np.isnan(estimated_points), centroid, estimated_points) - trial.moments.points
        )
        errors_m.append(np.linalg.norm(offset_m, axis=1))
    return float(np.concatenate(errors_m).mean())
