"""Derives findings from observations: per input, and against the model and the listed tags."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from blepos.core.ids import normalize_anchor_id
from blepos.core.method import Model
from blepos.core.site import Site, get_self_mode_keys
from blepos.receivers.diagnostic_session import DiagnosticSession
from blepos.receivers.diagnostics import (
    Diagnostic,
    format_anchor,
    format_anchors,
    format_count,
    format_list,
)
from blepos.receivers.rig.diagnostics import (
    DISABLE_FILTER_REMEDY,
    POWER_REMEDY,
    RigDiagnosticSession,
)
from blepos.receivers.rig.statistics import MAX_MESSAGE_GAP_S
from blepos.service.topics import ComponentFailure
from blepos.storage.config import Config

_RIG_ANCHOR_COUNT = 4


@dataclass
class Observations:
    """The data collected from each input and from the broker."""

    rigs: list[RigDiagnosticSession] = field(default_factory=list)
    receivers: Sequence[DiagnosticSession] = ()  # one per MQTT receiver type
    broker: str | None = None  # its name, if the connection succeeded
    broker_error: str | None = None
    denied_patterns: Sequence[str] = ()  # topic patterns that the broker's ACL drops
    failed_components: Sequence[ComponentFailure] = ()  # as the running service publishes them
    history_error: str | None = None  # of the configured file, whether or not a service runs


def diagnose_observations(
    observations: Observations,
    config: Config,
    site: Site | None,
    model: Model | None,
    tag: str | None,
) -> Iterator[Diagnostic]:
    """Yield all findings. `tag` is a tag that must be detected; if None, all listed tags must
    be.
    """
    for inspection in observations.rigs:
        for finding in inspection.get_diagnostics(site):
            needs_port_prefix = len(observations.rigs) > 1 and finding.subject != "port"
            yield finding._replace(cause=f"{inspection.port}: " * needs_port_prefix + finding.cause)
    if observations.broker_error:
        yield Diagnostic.from_error("broker", observations.broker_error)
    elif observations.broker:
        yield Diagnostic("ok", "broker", f"{observations.broker} is reached, and accepts the login")
    if observations.denied_patterns:
        cause = (
            "the broker's access list drops what this login sends to "
            f"{format_list(observations.denied_patterns)}"
        )
        rules = " and ".join(
            f"`topic readwrite {pattern}`" for pattern in observations.denied_patterns
        )
        yield Diagnostic("wrong", "access", cause, f"in mosquitto's, give this user {rules}")
    yield from _diagnose_components(observations)
    for receiver_inspection in observations.receivers:
        yield from receiver_inspection.get_diagnostics(site)
    detected_anchors = {
        key
        for inspection in (*observations.rigs, *observations.receivers)
        for key in inspection.anchors
    }
    if not detected_anchors:  # any further finding would be a consequence of this
        return
    model_findings = list(_check_model_anchors(detected_anchors, model, site)) if model else []
    yield from model_findings
    # A node of a multi-process site, or a process with a failed input, detects only some anchors.
    if not (
        config.node
        or _has_input_failure(observations)
        or any(f.verdict == "wrong" for f in model_findings)
    ):
        yield from _check_missing_anchors(observations, detected_anchors, site, model)
    yield from _check_tags(observations, config, tag)


def _diagnose_components(observations: Observations) -> Iterator[Diagnostic]:
    failures = [*observations.failed_components]
    if observations.history_error and all(f.component != "history" for f in failures):
        failures.append(ComponentFailure("history", observations.history_error))
    for failure in failures:
        finding = Diagnostic.from_error("component", str(failure))
        yield finding._replace(remedy=finding.remedy or "see the service's log")


def _has_input_failure(observations: Observations) -> bool:
    return any(inspection.error for inspection in observations.rigs) or bool(
        observations.broker_error and not observations.rigs
    )


def _check_model_anchors(
    detected_anchors: set[str], model: Model, site: Site | None
) -> Iterator[Diagnostic]:
    """Yield a finding on whether `model` covers `detected_anchors`."""
    unknown_anchors = detected_anchors - set(model.anchors)
    if self_mode_anchors := unknown_anchors & set(get_self_mode_keys(None).values()):
        cause = (
            f"in self mode, {format_anchors(self_mode_anchors, site)} stand for no anchor of "
            "the model"
        )
        yield Diagnostic("wrong", "model", cause, "give each anchor its `number` in the site file")
    elif len(unknown_anchors) > len(detected_anchors) / 2 and not detected_anchors.issuperset(
        model.anchors
    ):
        cause = (
            f"the model was made for other anchors: it has {format_anchors(model.anchors, site)}, "
            f"but those heard are {format_anchors(detected_anchors, site)}"
        )
        yield Diagnostic(
            "wrong", "model", cause, "use this site's model, or survey and train again"
        )
    elif unknown_anchors:
        cause = f"the model lacks {format_anchors(unknown_anchors, site)}, whose reports go unused"
        yield Diagnostic("note", "model", cause, "add it to the site, and train again")
    else:
        yield Diagnostic("ok", "model", "the model has every anchor that was heard")


def _check_missing_anchors(
    observations: Observations, detected_anchors: set[str], site: Site | None, model: Model | None
) -> Iterator[Diagnostic]:
    """Yield a finding for each anchor of `site` or `model` that is not in `detected_anchors`."""
    expected = {
        *map(normalize_anchor_id, site.anchors if site else ()),
        *(model.anchors if model else ()),
    }
    if not expected and not observations.receivers and len(detected_anchors) < _RIG_ANCHOR_COUNT:
        cause = f"a rig has {_RIG_ANCHOR_COUNT} anchors, so one may be silent"
        yield Diagnostic("note", "silent", cause, "give --model or --config to learn which")
    is_too_short = any(
        inspection.anchors and inspection.active_s < MAX_MESSAGE_GAP_S
        for inspection in observations.rigs
    )
    for key in sorted(expected - detected_anchors):
        cause = f"{format_anchor(key, site)} is silent"
        if is_too_short:
            yield Diagnostic(
                "note", "silent", f"{cause}, or was missed", "listen for more --seconds"
            )
        else:
            remedy = (
                "check its power, its Wi-Fi and its name"
                if observations.receivers
                else POWER_REMEDY
            )
            yield Diagnostic("wrong", "silent", cause, remedy)


def _check_tags(
    observations: Observations, config: Config, requested_tag: str | None
) -> Iterator[Diagnostic]:
    """Yield findings on detected, undetected and unlisted tags, and on duplicate ids."""
    max_rssi_dbm: dict[str, float] = {}
    advertised_names: dict[str, str] = {}
    for inspection in (*observations.rigs, *observations.receivers):
        advertised_names |= {id: f'"{name}", ' for id, name in inspection.advertised_names.items()}
        for id, rssi_dbm in inspection.max_rssi_dbm.items():
            max_rssi_dbm[id] = max(rssi_dbm, max_rssi_dbm.get(id, rssi_dbm))
    expected_tags = [requested_tag] if requested_tag else [*config.tags]
    if detected_tags := [
        tag for tag in expected_tags if config.resolve_tag_id(tag) in max_rssi_dbm
    ]:
        yield Diagnostic("ok", "tags", f"heard: {', '.join(detected_tags)}")
    names = config.settings.names
    ids_by_rssi = sorted(max_rssi_dbm, key=max_rssi_dbm.__getitem__, reverse=True)
    unlisted_ids = (id for id in ids_by_rssi if id not in names)
    if unlisted_descriptions := [
        f"{id} ({advertised_names.get(id, '')}{max_rssi_dbm[id]:.0f} dBm)" for id in unlisted_ids
    ]:
        count_text = format_count(len(unlisted_descriptions), "unlisted tag" if names else "tag")
        yield Diagnostic(
            "ok",
            "tags",
            f"{count_text} heard, the loudest first: {', '.join(unlisted_descriptions)}",
        )
    for tag in expected_tags if ids_by_rssi else ():
        if tag not in detected_tags:
            detected_text = format_list([names.get(id, id) for id in ids_by_rssi])
            yield _diagnose_undetected_tag(
                tag, observations, config, bool(requested_tag), detected_text
            )
    if shared_id_count := sum(
        inspection.dropped["shared_id"] for inspection in observations.receivers
    ):
        cause = (
            f"{format_count(shared_id_count, 'reading')} came from other devices with a listed "
            "tag's id"
        )
        remedy = "list that tag by its IRK or its address, or blepos may follow the wrong one"
        yield Diagnostic("wrong", "ids", cause, remedy)


def _diagnose_undetected_tag(
    tag: str, observations: Observations, config: Config, is_requested: bool, detected_text: str
) -> Diagnostic:
    """Return the finding for an undetected `tag`, blaming the anchors' filter if that is
    plausible.
    """
    for inspection in observations.rigs:
        # Anchors cannot be queried, so the filter is certain only if the service manages it.
        is_filter_known, tags = inspection.probe.owned_by_service, inspection.confirmed_tags
        filtered_tag = (
            inspection.probe.filter if is_filter_known else tags[0] if len(tags) == 1 else None
        )
        if filtered_tag and filtered_tag != config.resolve_tag_id(tag):
            is_intended = not is_requested and filtered_tag == inspection.requested_filter
            verb = "hides" if is_filter_known else "may hide"
            cause = (
                f"{tag} was not heard, only {filtered_tag}: the anchors' filter {verb} all others"
            )
            remedy = f"{DISABLE_FILTER_REMEDY}; if nothing changes, check the tag"
            return Diagnostic("note" if is_intended else "wrong", "filter", cause, remedy)
    remedy = "bring it near, and check its battery and its id; if its address rotates, give its IRK"
    return Diagnostic(
        "wrong", "tags", f"{tag} was not heard, though others were: {detected_text}", remedy
    )
