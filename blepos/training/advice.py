"""The service's subprocess that turns an `AdviceRequest` file into `Advice` on standard output."""

import sys
from pathlib import Path

import msgspec

from blepos.core.site import Site
from blepos.errors import InputError
from blepos.storage.advice import Advice, AdviceRequest
from blepos.storage.dataset import LabelInterval
from blepos.storage.site import read_site
from blepos.training.inputs import TrainingRequest, read_dataset
from blepos.training.labelling.questions import MIN_GAIN, rank_questions
from blepos.training.labelling.status import assess_zones


def compute_advice(request: AdviceRequest) -> Advice:
    """Return the zones' status, with the best of `request.candidates` if it reaches `MIN_GAIN`."""
    site = read_site(Path(request.site)) if request.site else Site("Home")
    surveys, recordings = [*map(Path, request.surveys)], [*map(Path, request.recordings)]
    dataset = read_dataset(TrainingRequest(surveys=surveys, recordings=recordings), site)
    if not dataset:
        raise InputError("nothing has been recorded yet")
    advice = Advice(msgspec.to_builtins(assess_zones(site, dataset)))
    questions = rank_questions(site, dataset, request.candidates) if request.candidates else []
    if questions and (best := questions[0]).gain >= MIN_GAIN:
        advice.candidate = LabelInterval(best.tag, float(best.start), float(best.end), None)
        advice.zones = [*best.zones]
    return advice


if __name__ == "__main__":
    try:
        advice_request = msgspec.json.decode(Path(sys.argv[1]).read_bytes(), type=AdviceRequest)
        print(msgspec.json.encode(compute_advice(advice_request)).decode())
    except InputError as error:
        sys.exit(str(error))
