"""Decides when the service may train automatically, on which files, and whether to activate."""

from pathlib import Path

from blepos.application.model_registry import ModelMetadata, RegisteredModel
from blepos.core.method import Model
from blepos.storage.config import Config
from blepos.storage.survey.labels import is_label_file


def find_blocker(
    config: Config,
    model: Model | None,
    active_metadata: ModelMetadata | None,
    survey: list[str],
    survey_directory: Path,
) -> str | None:
    """Return why automatic training is impossible, or None. `survey` lists `survey_directory`."""
    if config.node:
        return "a site of several processes cannot learn by itself; use `blepos train --learn`"
    if not config.tags:
        return "only listed tags are learned from; give one a name"
    if not model:
        return "there is no model to start from; give each receiver a room, or train one"
    if not model.can_learn:
        return "this kind of model cannot learn; train one of the usual kind"
    was_trained_locally = active_metadata and active_metadata.survey is not None
    if model.has_survey and not was_trained_locally and all(map(is_label_file, survey)):
        return (
            "the model's survey is not here, and learning always starts from that; "
            f"copy it into {survey_directory}"
        )
    return None


def select_survey_files(
    survey: list[str], model: Model, active_metadata: ModelMetadata | None
) -> list[str]:
    """Return the files of `survey` that automatic training may use.

    An incomplete survey could degrade the model, so a file other than a label is used only
    after a user has trained on it.
    """
    if active_metadata and active_metadata.survey is not None:
        return [name for name in survey if is_label_file(name) or name in active_metadata.survey]
    return [name for name in survey if is_label_file(name) or model.has_survey]


def should_activate(candidate: ModelMetadata, active_metadata: ModelMetadata | None) -> bool:
    """Return whether `candidate` should replace the model that has `active_metadata`.

    A user's change to the labels or the site always applies. Anything that was only inferred must
    also have passed the comparison with that model.
    """
    if active_metadata and active_metadata.survey is not None:
        if (candidate.survey, candidate.site_crc) != (
            active_metadata.survey,
            active_metadata.site_crc,
        ):
            return True
    elif any(map(is_label_file, candidate.survey or ())):
        return True
    active_changes = _get_corrected_changes(active_metadata) if active_metadata else set()
    has_learned = candidate.learned or _get_corrected_changes(candidate) != active_changes
    return bool(has_learned and candidate.passed_comparison is not False)


def uses_removed_labels(metadata: ModelMetadata | None, survey: list[str]) -> bool:
    """Return whether the model of `metadata` learned from a label that is not in `survey`."""
    used_files = {*(metadata.survey or ())} if metadata else set()
    return any(map(is_label_file, used_files - {*survey}))


def find_model_without_removed_labels(
    models: list[RegisteredModel], active_metadata: ModelMetadata, survey: list[str]
) -> RegisteredModel | None:
    """Return the first of `models` that is like the active one, but has only labels in `survey`."""

    def describe_inputs(metadata: ModelMetadata) -> object:
        return metadata.kind, [name for name in metadata.survey or () if not is_label_file(name)]

    for model in models:
        if (
            (metadata := model.result)
            and metadata.survey is not None
            and describe_inputs(metadata) == describe_inputs(active_metadata)
            and not uses_removed_labels(metadata, survey)
        ):
            return model
    return None


def _get_corrected_changes(metadata: ModelMetadata) -> set[object]:
    return {(change.kind, change.anchors) for change in metadata.changes if change.is_correctable}
