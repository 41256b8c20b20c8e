"""The model file schema of the Polak method."""

from blepos.methods.polak.model import CHANNEL_COUNT, PolakModel
from blepos.methods.schema import (
    FOREST_FIELDS,
    FRACTION_RANGE,
    SITE_COORDINATE_RANGE,
    UNBOUNDED_RANGE,
    Field,
    ModelSchema,
    ValueRange,
    check_range,
)


def _check_indices(model: PolakModel) -> None:
    check_range("a floor", model.points[:, 2], ValueRange(0, len(model.site.floor_names) - 1))
    check_range(
        "a class distribution", model.forest.value, ValueRange(0, len(model.class_indices) - 1)
    )


SCHEMA = ModelSchema(
    PolakModel,
    {
        **FOREST_FIELDS,
        "inputs.cells": Field("features", "cells"),
        "inputs.complete_only": Field(),
        "places": Field("places 3", SITE_COORDINATE_RANGE),
        "verdict_places": Field("verdicts named", "places"),
        "verdict_shares": Field("verdicts named", FRACTION_RANGE),
        "forest.value": Field("nodes 1", UNBOUNDED_RANGE),
    },
    attribute_names={
        "places": "points",
        "verdict_places": "class_indices",
        "verdict_shares": "class_probabilities",
        "inputs": "feature_selector",
    },
    get_axis_sizes=lambda model: {"cells": len(model.anchors) * CHANNEL_COUNT},
    limits={"trees named": 2_000_000, "places": 200_000},
    check=_check_indices,
)
