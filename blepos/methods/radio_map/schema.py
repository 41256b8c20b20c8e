"""The model file schema of the radio-map method."""

import math

import msgspec
import numpy as np
from msgspec import Struct

from blepos.core.records import MAX_ANTENNAS
from blepos.core.site import Site
from blepos.methods.alignment import SiteTransform
from blepos.methods.radio_map.grid import FLOOR_SEPARATION_M
from blepos.methods.radio_map.likelihood import DEFAULT_SENSITIVITY_DBM, UNCALIBRATED_GAIN_STD_DB
from blepos.methods.radio_map.model import DEFAULT_TIME_CONSTANT_S, RadioMapModel
from blepos.methods.schema import (
    DB_RANGE,
    FOREST_FIELDS,
    METRES_RANGE,
    SECONDS_RANGE,
    SITE_COORDINATE_RANGE,
    STD_DB_RANGE,
    Document,
    Field,
    ModelSchema,
    ValueRange,
    check_range,
    pack_array,
    unpack_array,
)


class _AreaV1(Struct):
    prior: np.ndarray


class _RadioV1(Struct):
    gain_spread_db: float


class _ModelV1(Struct):
    """The fields of format 1 that are needed to derive the fields that it lacks."""

    site: Site
    area: _AreaV1
    radio: _RadioV1


def _check_floors(model: RadioMapModel) -> None:
    top_floor = len(model.transform.floor) - 1
    check_range("a scale", np.abs(np.linalg.det(model.transform.matrix)), ValueRange(1e-12, 1e12))
    for points in (model.grid.cells, model.reference_points.points, model.centres):
        check_range("a floor", points[:, 2] / FLOOR_SEPARATION_M, ValueRange(-0.4, top_floor + 0.4))


def _upgrade_document(document: Document) -> Document:
    """Migrate `document` from format 1, which has no cells outside the surveyed area.

    A format 1 model built without a survey is recognised by its wide gain prior.
    """
    if "memory_s" not in document:
        model_v1 = msgspec.convert(document, _ModelV1, dec_hook=unpack_array)
        transform, cell_count = (
            SiteTransform.create_identity(len(model_v1.site.floor_names)),
            len(model_v1.area.prior),
        )
        document["frame"] = {
            "matrix": pack_array(transform.matrix),
            "floor": pack_array(transform.floor),
        }
        document["area"]["known_squares"] = cell_count
        document["radio"]["error_scale"] = pack_array(np.ones(cell_count, np.float32))
        document["radio"]["faintest_dbm"] = DEFAULT_SENSITIVITY_DBM
        document["memory_s"] = DEFAULT_TIME_CONSTANT_S
        document["surveyed"] = model_v1.radio.gain_spread_db < UNCALIBRATED_GAIN_STD_DB
    return document


SCHEMA = ModelSchema(
    RadioMapModel,
    {
        **FOREST_FIELDS,
        "centres": Field("anchors 3", METRES_RANGE),
        "area.origin": Field("2", SITE_COORDINATE_RANGE),
        "area.step_m": Field("", ValueRange(0.05, 1e4)),
        "area.squares": Field("squares 3", METRES_RANGE),
        "area.prior": Field("squares", ValueRange(0, 1e6, 2)),
        "area.known_squares": Field(),
        "area.nearest": Field("map_floors rows columns", "squares"),
        "patches.squares": Field("patches patch_squares", "squares"),
        "patches.prior": Field("patches patch_squares", ValueRange(1e-6, 1e6)),
        "patches.anchors": Field("patches patch_anchors", "anchors"),
        "patches.of_square": Field("squares", "patches"),
        "radio.level_dbm": Field("squares anchors", DB_RANGE),
        "radio.level_error_db": Field("anchors", STD_DB_RANGE),
        "radio.error_scale": Field("squares", ValueRange(0.25, 100)),
        "radio.faintest_dbm": Field("", DB_RANGE),
        "radio.trait_mix": Field("raw_traits traits", ValueRange(-20, 20)),
        "radio.trait_db": Field("squares anchors traits", DB_RANGE),
        "radio.trait_error_db": Field("squares anchors", STD_DB_RANGE._replace(min_itemsize=2)),
        "radio.reading_noise_db": Field("", STD_DB_RANGE),
        "radio.fading_db": Field("", ValueRange(0, 1000)),
        "radio.gain_spread_db": Field("", STD_DB_RANGE),
        "forest.value": Field("nodes 3", METRES_RANGE),
        "spots.points": Field("spots 3", METRES_RANGE),
        "spots.cell_dbm": Field("spots anchors antennas channels", DB_RANGE),
        "spots.threshold": Field("", ValueRange(0, math.inf)),
        "radius_scale": Field("", ValueRange(0.01, 1000)),
        "memory_s": Field("", SECONDS_RANGE),
        "surveyed": Field(),
        "frame.matrix": Field("map_floors 3 3", ValueRange(-1e12, 1e12)),
        "frame.floor": Field("map_floors", "floors"),
    },
    attribute_names={
        "known_squares": "surveyed_count",
        "of_square": "patch_of_cell",
        "level_dbm": "rssi_dbm",
        "level_error_db": "rssi_error_db",
        "trait_mix": "feature_whitening",
        "trait_db": "feature_db",
        "trait_error_db": "feature_error_db",
        "gain_spread_db": "gain_std_db",
        "faintest_dbm": "sensitivity_dbm",
        "memory_s": "time_constant_s",
        "spots": "reference_points",
        "squares": "cells",
        "area": "grid",
        "frame": "transform",
    },
    get_axis_sizes=lambda model: {"features": 4 + len(model.anchors)},
    limits={
        "antennas": MAX_ANTENNAS,
        "channels": 3,
        "traits": MAX_ANTENNAS + 1,
        "patch_anchors": 100,
        "patch_squares": 2000,
        "patches patch_squares patch_anchors": 20_000_000,
        "patches patch_squares traits": 5_000_000,
        "patches patch_squares map_floors": 50_000_000,
    },
    may_be_empty=("spots", "traits", "raw_traits"),
    check=_check_floors,
    upgrade=_upgrade_document,
)
