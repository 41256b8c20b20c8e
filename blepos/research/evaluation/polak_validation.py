"""The held-out error that `train` reports for the forest of Polak et al. (2021)."""

from msgspec import structs

from blepos.core.settings import Settings
from blepos.core.site import Site
from blepos.research.evaluation.compare import compare_methods
from blepos.research.evaluation.splits import split_by_points
from blepos.research.evaluation.trial import Trial
from blepos.research.methods.polak_forest import PolakForest
from blepos.research.methods.recording import Recording

_MAX_VALIDATION_TREES = 24  # enough to estimate the error at a fraction of the cost


def describe_error(method: PolakForest, site: Site, recording: Recording, seed: int) -> str:
    """Return a summary of the error of `method` on a held-out fifth of the survey points."""
    test_mask = split_by_points(recording, 5, seed) == 0
    trial = Trial.from_recordings(
        recording.select(~test_mask), recording.select(test_mask), Settings().interval_s
    )
    reduced_method = structs.replace(method, trees=min(method.trees, _MAX_VALIDATION_TREES))
    for outcome in compare_methods(
        site, {"polak-forest": reduced_method}, [trial], seed=seed
    ).outcomes:
        if (metrics := outcome.compute_metrics(site))["answered"]:
            return (
                f"With a fifth of the places left out, and {reduced_method.trees} trees, "
                "the error there "
                f"was {metrics['mean_m']:.1f} m on average and under {metrics['p95_m']:.1f} m 95% "
                "of the time. It is far smaller on a surveyed place."
            )
    return "The survey is too small to measure the error between its places."
