"""Model schemas: how each type of model is serialised, and how its arrays are validated.

An invalid model must fail when it is loaded, not during a run: an index could be out of bounds, an
RSSI value could produce NaN, and small arrays could broadcast beyond the available memory. The
limits are far above any value that training produces.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from operator import attrgetter, getitem
from typing import Any, NamedTuple

import msgspec
import numpy as np

from blepos.core.method import Model
from blepos.core.site import MAX_ANCHORS, MAX_COORDINATE_M

Document = dict[str, Any]


class ValueRange(NamedTuple):
    """The inclusive bounds of an array's values, and its minimum item size."""

    low: float
    high: float
    min_itemsize: int = 4  # half precision overflows at 65,504


METRES_RANGE, SITE_COORDINATE_RANGE = (
    ValueRange(-1e5, 1e5),
    ValueRange(-2 * MAX_COORDINATE_M, 2 * MAX_COORDINATE_M),
)
DB_RANGE, STD_DB_RANGE = ValueRange(-1000, 1000, 2), ValueRange(0.01, 1000)
FRACTION_RANGE, SECONDS_RANGE = ValueRange(0, 1, 2), ValueRange(0.01, 1e9)
UNBOUNDED_RANGE = ValueRange(-math.inf, math.inf)


class Field(NamedTuple):
    """One value in a model file. Its key in the file never changes."""

    axes: str = ""
    values: ValueRange | str | None = None  # or the axis that it indexes; None if it is not numeric


FOREST_FIELDS = {
    "forest.threshold": Field("nodes", UNBOUNDED_RANGE),
    "forest.roots": Field("trees", "nodes"),
    "forest.feature": Field("nodes", "features"),
    "forest.children": Field("nodes 2", "nodes"),
    "forest.depth": Field(),
}
_COMMON_FIELDS = {"site": Field(), "anchors": Field()}  # the site has the keys of site.toml
_OFFSETS_KEY = "stated_offsets_db"
_COMMON_LIMITS = {"anchors": MAX_ANCHORS, "trees": 10_000}


@dataclass(frozen=True)
class ModelSchema[M: Model]:
    """The stored fields of one model type, with their validation and format migration."""

    model: type[M]
    fields: Mapping[str, Field]
    get_axis_sizes: Callable[[M], dict[str, int]]  # for axes not inferred from array shapes
    limits: Mapping[str, int]  # maximum products of axis sizes
    # The attribute name for each part of a dotted key that is spelt differently in the file.
    attribute_names: Mapping[str, str] = frozendict()
    may_be_empty: tuple[str, ...] = ()
    check: Callable[[M], None] = lambda _: None  # further validation; raises ValueError
    upgrade: Callable[[Document], Document] = lambda document: document  # migrates older formats

    def serialize_model(self, model: M) -> Document:
        """Return the fields of `model` as a nested document."""
        keys = *_COMMON_FIELDS, *self.fields
        document = _nest_dotted_keys({key: attrgetter(self._get_path(key))(model) for key in keys})
        return document | {_OFFSETS_KEY: model.stated_offsets_db}

    def deserialize_model(self, document: Document) -> M:
        """Migrate, convert and validate `document`. Raises ValueError with the cause."""
        document = self.upgrade(document)
        try:
            values = {
                self._get_path(key): reduce(getitem, key.split("."), document)
                for key in (*_COMMON_FIELDS, *self.fields)
            }
        except KeyError as error:
            raise ValueError(f"it lacks {error}") from None
        values[_OFFSETS_KEY] = document.get(_OFFSETS_KEY, {})
        model = msgspec.convert(_nest_dotted_keys(values), self.model, dec_hook=unpack_array)
        if _OFFSETS_KEY not in document and model.has_survey:  # formats 1 and 2 subtracted none
            model = msgspec.structs.replace(
                model, stated_offsets_db=dict.fromkeys(model.anchors, 0.0)
            )
        self._check_arrays(model)
        self.check(model)
        return model

    def _get_path(self, key: str) -> str:
        """Return the model's attribute path for the dotted `key` of the file."""
        return ".".join(self.attribute_names.get(part, part) for part in key.split("."))

    def _check_arrays(self, model: M) -> None:
        """Raise ValueError unless the arrays of `model` have consistent shapes and valid values."""
        if len({*model.anchors}) < len(model.anchors):
            raise ValueError("it has a duplicate anchor")
        sizes = {"1": 1, "2": 2, "3": 3, "anchors": len(model.anchors)}
        sizes |= {"floors": len(model.site.floor_names)} | self.get_axis_sizes(model)
        arrays = [
            (key, np.asarray(attrgetter(self._get_path(key))(model)), axes.split(), values)
            for key, (axes, values) in self.fields.items()
            if values
        ]
        for key, array, axes, _ in arrays:
            shape = array.shape
            if shape != tuple(map(sizes.setdefault, axes, shape, strict=False)) or len(
                shape
            ) != len(axes):
                raise ValueError(f"{key} has a shape that is inconsistent with the other arrays")
        for product, limit in {**_COMMON_LIMITS, **self.limits}.items():
            if math.prod(sizes.get(axis, 0) for axis in product.split()) > limit:
                raise ValueError(f"{product.replace(' ', ' × ')} is over the limit of {limit:,}")
        for axis, size in sizes.items():
            if not size and axis not in self.may_be_empty:
                raise ValueError(f"it has no {axis}")
        for key, array, _, values in arrays:
            if isinstance(values, str):
                check_range(key, array, ValueRange(0, sizes[values] - 1, 2), "i")
            else:
                check_range(key, array, values)


def check_range(name: str, array: np.ndarray, values: ValueRange, kind: str = "f") -> None:
    """Raise ValueError unless `array` has the dtype `kind` and lies within `values`."""
    if array.size and not (
        array.dtype.kind == kind
        and values.min_itemsize <= array.itemsize <= 8
        and values.low <= float(array.min())
        and float(array.max()) <= values.high
    ):
        raise ValueError(f"{name} is out of range")


def pack_array(array: np.ndarray) -> tuple[str, tuple[int, ...], bytes]:
    return array.dtype.str, array.shape, array.tobytes()


def unpack_array(_: type, packed: tuple[str, list[int], bytes]) -> np.ndarray:
    """Decode `packed` (dtype, shape, bytes). Raises ValueError unless it holds finite numbers."""
    dtype, shape, data = packed
    if not re.fullmatch("[<>|][iuf][1248]", dtype):
        raise ValueError("an array holds something other than numbers")
    if not np.isfinite(array := np.frombuffer(data, dtype).reshape(shape)).all():
        raise ValueError("an array holds NaN or infinity")
    return array


def _nest_dotted_keys(values: Mapping[str, object]) -> Document:
    document: Document = {}
    for path, value in values.items():
        *tables, key = path.split(".")
        reduce(lambda table, name: table.setdefault(name, {}), tables, document)[key] = value
    return document
