"""Selection of the survey readings that an evaluation uses."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from blepos.core.ids import normalize_anchor_id
from blepos.core.site import Site
from blepos.errors import InputError
from blepos.storage.dataset import Dataset
from blepos.storage.toml import suggest_name


def filter_readings(
    survey: Dataset, channels: Collection[int] | None, antennas: Collection[int] | None
) -> Dataset:
    """Return `survey` with only the readings on `channels` and `antennas`. None selects all."""
    for option, column, requested in [
        ("channels", "channel", channels),
        ("antennas", "antenna", antennas),
    ]:
        if requested is not None:
            values = getattr(survey.readings, column)
            present = np.unique(values).tolist()
            if absent := [number for number in requested if number not in present]:
                raise InputError(
                    f"--{option}: no reading has {column} {absent[0]}; "
                    f"use some of {','.join(map(str, present))}"
                )
            survey = _select_readings(survey, np.isin(values, list(requested)))
    return survey


def reindex_anchors(test: Dataset, anchors: list[str]) -> Dataset:
    """Return `test` indexed by `anchors`, without the readings of any other anchor."""
    if not {*test.list_detected_anchors()} & {*anchors}:
        raise InputError("--test: none of its anchors is in the survey; use this site's recording")
    return test.reindex_anchors(anchors)


def find_anchor_index(label: str, site: Site, anchors: list[str]) -> int:
    """Return the index in `anchors` of the anchor whose name or id is `label`."""
    anchor_names = [site.find_anchor(key)[0] for key in anchors]
    for index, (key, name) in enumerate(zip(anchors, anchor_names, strict=True)):
        if normalize_anchor_id(label) in (key, normalize_anchor_id(name)):
            return index
    raise InputError(f"--drop-anchor {label}: no such anchor; {suggest_name(label, anchor_names)}")


def _select_readings(survey: Dataset, mask: np.ndarray) -> Dataset:
    return replace(survey, readings=survey.readings.select_subset(mask), time=survey.time[mask])
