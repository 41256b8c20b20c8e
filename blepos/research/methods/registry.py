"""The registry of methods by name, and their construction from `--param` values."""

from collections.abc import Iterable, Mapping
from typing import Literal, get_args, get_origin

import msgspec

from blepos.errors import InputError
from blepos.research.methods.base import Method
from blepos.research.methods.bayes import BayesGaussian, BayesHistogram, BayesKernel
from blepos.research.methods.freeloc import Freeloc
from blepos.research.methods.geometry import Centroid, Proximity, Trilateration
from blepos.research.methods.neighbours import Differential, WeightedKnn
from blepos.research.methods.polak import PolakKnn, PolakMlp, PolakSvm
from blepos.research.methods.polak_forest import PolakForest
from blepos.research.methods.polygon import Polygon
from blepos.research.methods.regression import Linear, Mlp, Svr
from blepos.research.methods.served import (
    DefaultForest,
    DefaultZones,
    UnlabelledZones,
    UnsurveyedZones,
)
from blepos.research.methods.similarity import Ngram, Tanimoto
from blepos.storage.toml import suggest_name

METHODS: dict[str, type[Method]] = {
    "forest": DefaultForest,
    "zones": DefaultZones,
    "zones-unlabelled": UnlabelledZones,
    "zones-unsurveyed": UnsurveyedZones,
    "polak-forest": PolakForest,
    "polak-knn": PolakKnn,
    "polak-svm": PolakSvm,
    "polak-mlp": PolakMlp,
    "bayes-gaussian": BayesGaussian,
    "bayes-histogram": BayesHistogram,
    "bayes-kernel": BayesKernel,
    "weighted-knn": WeightedKnn,
    "mlp": Mlp,
    "svr": Svr,
    "polygon": Polygon,
    "proximity": Proximity,
    "freeloc": Freeloc,
    "tanimoto": Tanimoto,
    "ngram": Ngram,
    "linear": Linear,
    "differential": Differential,
    "trilateration": Trilateration,
    "centroid": Centroid,
}


def create_methods(names: Iterable[str], parameters: Mapping[str, str]) -> dict[str, Method]:
    """Return the methods called `names`. Each of `parameters` is set on all that define it."""
    names = [
        expanded_name for name in names for expanded_name in (METHODS if name == "all" else [name])
    ]
    for name in names:
        if name not in METHODS:
            raise InputError(f"--method {name}: no such method; {suggest_name(name, METHODS)}")
    valid_keys = dict.fromkeys(key for name in names for key in METHODS[name].__struct_fields__)
    for key in parameters:
        if key not in valid_keys:
            raise InputError(
                f"--param {key}: no chosen method has it; {suggest_name(key, valid_keys)}"
            )
    return {name: _create_method(name, parameters) for name in names}


def _create_method(name: str, parameters: Mapping[str, str]) -> Method:
    values = {}
    for field in msgspec.structs.fields(METHODS[name]):
        if (text := parameters.get(field.name)) is None:
            continue
        raw_value = text.split(",") if get_origin(field.type) is tuple else text
        try:
            values[field.name] = msgspec.convert(raw_value, field.type, strict=False)
        except msgspec.ValidationError as error:
            if get_origin(field.type) is Literal:
                remedy = f"use one of: {', '.join(map(str, get_args(field.type)))}"
            else:
                remedy = f"its default is {field.default}"
            raise InputError(
                f"--param {field.name}={text}: for {name}, {error}; {remedy}"
            ) from None
    return METHODS[name](**values)
