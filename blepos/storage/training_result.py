"""The JSON lines that `blepos train --json` prints. The result is also stored with the model."""

from typing import Literal

from msgspec import Struct

from blepos.estimation.anchor_change import AnchorChange

ModelKind = Literal["coordinates", "zones"]


class WeakArea(Struct):
    """A location with a high positioning error."""

    x: float
    y: float
    floor: str | None
    error_m: float


class TrainingResult(Struct):
    """The summary and metrics of a training run. A metric is None if it cannot be measured."""

    lines: list[str] = []
    kind: ModelKind = "coordinates"
    places: int | None = None
    mean_m: float | None = None
    p95_m: float | None = None
    hit_rate: float | None = None
    worst_areas: list[WeakArea] = []
    learned: bool | None = None  # False if unlabelled data was given but did not improve the model
    learning: list[str] = []  # the entries of `lines` that concern unlabelled data
    changes: list[AnchorChange] = []  # detected anchor changes
    passed_comparison: bool | None = None  # False if it is worse than the model of `--compare`


class TrainingMessage(Struct, omit_defaults=True):
    """One output line: either the progress of a stage, or the final result."""

    stage: str | None = None
    done: int | None = None
    total: int | None = None
    result: TrainingResult | None = None
