"""The model file schema of the zones method."""

import numpy as np

from blepos.core.site import MAX_ZONES
from blepos.methods.schema import (
    DB_RANGE,
    FRACTION_RANGE,
    STD_DB_RANGE,
    Field,
    ModelSchema,
    ValueRange,
)
from blepos.methods.zones.migration import upgrade_document
from blepos.methods.zones.mixture import MAX_COMPONENTS
from blepos.methods.zones.model import ZoneModel

_PROBABILITY_RANGE, _COUNT_RANGE = ValueRange(1e-4, 1 - 1e-4), ValueRange(0, 1e9)


def _check_mixture_weights(model: ZoneModel) -> None:
    zone_index = model.components.zone_index
    if not np.allclose(np.bincount(zone_index, model.components.weight)[zone_index], 1, atol=0.01):
        raise ValueError("the weights of a zone's components do not sum to 1")


SCHEMA = ModelSchema(
    ZoneModel,
    {
        "zones": Field(),
        "anchor_zone": Field("anchors", "outputs"),
        "anchor_offset_db": Field("anchors", DB_RANGE),
        "components.mean_dbm": Field("anchors components", DB_RANGE),
        "components.std_db": Field("anchors components", STD_DB_RANGE),
        "components.detection_probability": Field("anchors components", _PROBABILITY_RANGE),
        "components.mean_proximity": Field("outputs components", FRACTION_RANGE),
        "components.weight": Field("components", ValueRange(1e-6, 1)),
        "components.zone_index": Field("components", "zones"),
        "components.is_fallback": Field("components", "2"),
        "transitions.count": Field("components components", _COUNT_RANGE),
        "transitions.duration_s": Field("components", _COUNT_RANGE),
        "labelled_s": Field("zones", _COUNT_RANGE),
        "report_interval_s": Field("", _COUNT_RANGE),
    },
    # The outputs are the zones and the outside.
    get_axis_sizes=lambda model: {"zones": len(model.zones), "outputs": len(model.zones) + 1},
    limits={"zones": MAX_ZONES, "components": MAX_COMPONENTS},
    may_be_empty=("components",),
    check=_check_mixture_weights,
    upgrade=upgrade_document,
)
