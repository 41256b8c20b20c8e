"""The JSON messages between the service and the subprocess that chooses its questions."""

from typing import Any

from msgspec import Struct

from blepos.storage.dataset import LabelInterval


class AdviceRequest(Struct):
    """The paths of the training inputs, and the intervals that could be asked about now."""

    surveys: list[str]
    recordings: list[str]
    site: str | None
    candidates: list[LabelInterval]


class Advice(Struct):
    """The state of each zone, and the candidate that is most worth asking about, if any is."""

    zone_status: dict[str, Any]
    candidate: LabelInterval | None = None
    zones: list[str] = []  # the possible answers, likeliest first
