"""The trainer of `blepos train --method polak-forest`."""

from collections.abc import Mapping

from blepos.core.method import Model
from blepos.errors import InputError
from blepos.research.evaluation.polak_validation import describe_error
from blepos.research.methods.polak_forest import PolakForest
from blepos.research.methods.recording import Recording
from blepos.research.methods.registry import create_methods
from blepos.storage.training_result import TrainingResult
from blepos.training.train import TrainingJob


def train_polak_forest(
    parameters: Mapping[str, str], job: TrainingJob
) -> tuple[Model, TrainingResult]:
    """Return the random forest of Polak et al. (2021) with `parameters`. It requires a survey."""
    if job.request.recordings:
        raise InputError("--learn: polak-forest learns from a survey alone; leave one of them out")
    if not (survey := job.select_survey(has_coordinates=True, is_optional=False)):
        raise InputError("polak-forest learns from a survey; give one, or use the default method")
    (method,) = create_methods(["polak-forest"], dict(parameters)).values()
    assert isinstance(method, PolakForest)
    recording, seed = Recording.from_survey(survey), job.request.seed
    model = method.train_model(job.site, recording, seed, job.track_training)
    line = describe_error(method, job.site, recording, seed)
    return model, TrainingResult([line], places=len(model.points))
