"""The public Python API: training, the service's pipeline, and queries of its history database."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from datetime import date
from os import PathLike, fspath
from pathlib import Path
from time import time as unix_now
from typing import Annotated, Any, TypedDict, Unpack

import msgspec
from msgspec.structs import replace

from blepos.core import records
from blepos.core.method import Model as Model
from blepos.core.pipeline import Pipeline
from blepos.core.records import Availability, Report
from blepos.core.records import Position as Position
from blepos.core.records import ZoneChange as ZoneChange
from blepos.core.settings import Settings
from blepos.errors import InputError
from blepos.receivers import readings as plain
from blepos.receivers.receiver import DecoderContext
from blepos.storage.config import Config, validate_tags
from blepos.storage.files import check_overwrite_allowed, write_atomically
from blepos.storage.formats import MODEL_FORMAT
from blepos.storage.history.reader import Dwell as Dwell
from blepos.storage.history.reader import HistoryQuery, read_history
from blepos.storage.history.reader import Visit as Visit
from blepos.storage.history.reader import Whereabouts as Whereabouts
from blepos.storage.history.times import parse_time, validate_time
from blepos.storage.model_file import write_model
from blepos.storage.recordings import normalize_arrivals, read_initial_state, read_inputs
from blepos.storage.replay import create_replay_pipeline
from blepos.storage.tables.cells import MAX_TIME_S
from blepos.storage.training_result import TrainingResult as TrainingResult
lazy from blepos.training import train
lazy from blepos.training.inputs import TrainingRequest

Event = Position | ZoneChange
Time = float | str | date
FilePath = str | PathLike[str]


class _HistoryFilters(TypedDict, total=False):
    tag: str | None
    zone: str | None
    start: Time | None
    end: Time | None


class Reading(plain.Reading, kw_only=True):
    """One RSSI sample: `Reading(tag, anchor, rssi, channel=0, antenna=0, time=seconds)`."""

    time: float


def load_model(path: FilePath, site: FilePath | None = None) -> Model:
    """Load the model that `blepos train` wrote to `path`.

    If `site` is given, that site file's zones and names replace the model's.
    """
    _, model = Config(
        model=str(Path(path)), site=fspath(site) if site else None
    ).load_site_and_model()
    assert model
    return model


def train_model(
    *surveys: FilePath,
    site: FilePath | None = None,
    learn: FilePath | Iterable[FilePath] = (),
    labels: FilePath | None = None,
    motion: FilePath | None = None,
    tags: str | Iterable[str] = (),
    method: str | None = None,
    seed: int = 0,
) -> tuple[Model, TrainingResult]:
    """Return the model that `blepos train` gives for these arguments, and its training result.

    `learn` is one recording or several, and `tags` one id or several.
    """
    try:
        request = TrainingRequest(
            surveys=[*map(Path, surveys)],
            recordings=[*map(Path, [learn] if isinstance(learn, str | PathLike) else learn)],
            labels=None if labels is None else Path(labels),
            motion=None if motion is None else Path(motion),
            site=None if site is None else Path(site),
            tags=msgspec.convert([tags] if isinstance(tags, str) else [*tags], list[str]),
            method=msgspec.convert(method, str | None),
            seed=msgspec.convert(seed, Annotated[int, msgspec.Meta(ge=0)]),
        )
    except (TypeError, msgspec.ValidationError) as error:
        raise InputError(f"an argument of train_model is invalid: {error}") from None
    return train.train_model(request)


def save_model(model: Model, path: FilePath) -> None:
    """Atomically write `model` to `path`, which must not be an existing file of another type."""
    _require_model(model)
    check_overwrite_allowed(Path(path), MODEL_FORMAT.magic, "a model")
    with write_atomically(Path(path)) as file:
        write_model(model, file)


class Tracker:
    """Tracks tags. It reads no clock: time advances with the readings and with `advance`.

    `tags` maps names to ids. If it is not empty, other tags are skipped unless `track_unlisted` is
    true.
    """

    def __init__(
        self,
        model: Model,
        *,
        tags: Mapping[str, str] | None = None,
        track_unlisted: bool = False,
        interval: float = Settings.interval_s,
        wait_ms: float = Settings.wait_s * 1000,
        away_after_s: float | None = None,
    ) -> None:
        _require_model(model)
        if not isinstance(tags or {}, Mapping):
            raise InputError('tags maps names to ids, as {"keys": "fe:d7:ce:a7:5c:be"}')
        config_values = {
            "tags": {name: {"id": id} for name, id in (tags or {}).items()},
            "track_unlisted": track_unlisted or not tags,
            "interval": interval,
            "wait_ms": wait_ms,
            "away_after_s": away_after_s,
        }
        try:
            config = msgspec.json.decode(_encode_json(config_values), type=Config)
        except (msgspec.ValidationError, TypeError) as error:
            raise InputError(f"an option of the Tracker is wrong: {error}") from None
        if validation_errors := list(validate_tags(config.tags)):
            raise InputError("\n".join(validation_errors))
        self._model, self._settings = model, config.settings
        self._pipeline = Pipeline(model, self._settings)
        dropped = self._pipeline.dropped
        self._context = DecoderContext(
            model.site, config.build_identities(), dropped, model.anchors
        )
        self._now = -MAX_TIME_S

    @property
    def dropped(self) -> Counter[str]:
        """The number of inputs skipped so far, by reason."""
        return +self._pipeline.dropped

    def push(self, readings: Iterable[Reading]) -> list[Event]:
        """Return the events that `readings` complete. If one is invalid, none is used."""
        if isinstance(readings, Reading):
            raise InputError("push takes a list of readings; write push([reading])")
        reports = [
            report
            for group in _group_by_time(readings)
            for report in self._convert_to_reports(group)
        ]
        return _filter_public_events(self._pipeline.push(self._assign_arrival_times(reports)))

    def advance(self, now: float) -> list[Event]:
        """Advance the time to `now`, and return the events of the timeouts that expire.

        All readings up to `now` must have been pushed. Tags that are no longer detected become
        away.
        """
        now = _validate_seconds(now)
        self._assign_arrival_times([Report(now, now, "", "", (), ())])
        return _filter_public_events(self._pipeline.advance(self._now))

    def finish(self) -> list[Event]:
        """Stop waiting for other anchors, and return the pending positions."""
        return _filter_public_events(self._pipeline.finish())

    def replay(self, path: FilePath) -> Iterator[Event]:
        """Yield the events of the recording at `path`, which is read in batches, then finish.

        Any format that `blepos replay` reads is accepted.
        """
        model, dropped, identities = self._model, self._pipeline.dropped, self._context.identities
        if self._now == -MAX_TIME_S and any(state := read_initial_state(Path(path))):
            self._pipeline = create_replay_pipeline(model, self._settings, state, dropped)
        for inputs in read_inputs(Path(path), model.site, dropped, identities, None, model.anchors):
            self._now = inputs[-1].arrival
            yield from _filter_public_events(self._pipeline.push(inputs))
        yield from self.finish()

    def _convert_to_reports(self, group: list[Reading]) -> list[Report]:
        """Convert `group` through the reading topic's JSON payload, so that both validate alike."""
        try:
            readings = msgspec.json.decode(_encode_json(group), type=list[plain.Reading])
            return plain.group_readings(readings, float(group[0].time), self._context)
        except (ValueError, TypeError, msgspec.DecodeError) as error:
            raise InputError(
                f"a reading of the time {group[0].time} is wrong: {error}; give the tag and "
                "anchor as text, rssi in dBm, channel 0–2 or 37–39, and antenna from 0"
            ) from None

    def _assign_arrival_times(self, reports: list[Report]) -> list[Report]:
        """Assign arrival times to `reports` as for a file's rows, continuing from the last
        batch.
        """
        if reports:
            sentinel = replace(reports[0], arrival=self._now)
            _, *reports = normalize_arrivals([sentinel, *reports], Path("the batch"))
            self._now = reports[-1].arrival
        return reports


class History:
    """Runs the queries of `blepos history`. Each query reads the file's current contents.

    A time is Unix seconds, a `datetime` (local if it is naive), or text such as "yesterday 14:00".
    `tag` is a name or an id.
    """

    def __init__(self, path: FilePath) -> None:
        self._path = Path(path)
        self.tags()

    def tags(self) -> list[str]:
        """Return the names of the tags in the history."""
        with read_history(self._path) as history:
            return history.list_tag_names()

    def at(
        self, time: Time, *, tag: str | None = None, zone: str | None = None
    ) -> list[Whereabouts]:
        """Return each tag's location at `time`, optionally filtered by `tag` and `zone`."""
        with read_history(self._path) as history:
            return history.query_locations(_to_unix_time(time), _build_query(tag, zone))

    def visits(self, **filters: Unpack[_HistoryFilters]) -> list[Visit]:
        """Return the visits that overlap the time range, unclipped and ordered by entry time."""
        with read_history(self._path) as history:
            return list(history.query_visits(_build_query(**filters)))

    def dwell(self, *, daily: bool = False, **filters: Unpack[_HistoryFilters]) -> list[Dwell]:
        """Return each tag's time in each zone within the time range, per day if `daily`."""
        with read_history(self._path) as history:
            return history.query_dwell_times(_build_query(**filters), daily=daily)

    def track(self, **filters: Unpack[_HistoryFilters]) -> list[Whereabouts]:
        """Return the stored positions that match `filters`, in chronological order."""
        with read_history(self._path) as history:
            return list(history.query_track(_build_query(**filters)))


def _require_model(model: object) -> None:
    if not isinstance(model, Model):
        raise InputError(f"{model!r:.80} is not a model; get one from blepos.load_model(path)")


def _build_query(
    tag: str | None = None,
    zone: str | None = None,
    start: Time | None = None,
    end: Time | None = None,
) -> HistoryQuery:
    """Validate the filters and return them as a history query."""
    if not all(isinstance(name, str | None) for name in (tag, zone)):
        raise InputError('tag and zone each take one name, as tag="keys"')
    query = HistoryQuery(
        [] if tag is None else [tag],
        [] if zone is None else [zone],
        -math.inf if start is None else _to_unix_time(start),
        math.inf if end is None else _to_unix_time(end),
    )
    if query.end <= query.start:
        raise InputError("the end is not after the start; for a whole day, end at the next day")
    return query


def _to_unix_time(time: Time) -> float:
    if isinstance(time, str | date):
        return parse_time(str(time), unix_now())
    return validate_time(_validate_seconds(time))


def _filter_public_events(events: list[records.Event]) -> list[Event]:
    return [event for event in events if not isinstance(event, Availability)]


def _group_by_time(readings: Iterable[Reading]) -> Iterator[list[Reading]]:
    """Yield runs of `readings` with equal time and no repeated (tag, anchor, antenna)."""
    group: dict[object, Reading] = {}
    time = None
    for reading in readings:
        try:
            link = reading.tag, reading.anchor, reading.antenna
            starts_group = link in group or reading.time != time
        except AttributeError, TypeError:
            raise InputError(
                f"a {type(reading).__name__} that cannot be read; "
                "push a list of blepos.Reading(tag, anchor, rssi, time=seconds)"
            ) from None
        if starts_group or not group:
            if group:
                yield list(group.values())
            group, time = {}, _validate_seconds(reading.time)
        group[link] = reading
    if group:
        yield list(group.values())


def _validate_seconds(time: Any) -> float:
    """Return `time` as a float, or raise InputError unless it is a number within MAX_TIME_S."""
    try:
        if abs(time) < MAX_TIME_S:
            return float(time)
    except TypeError:
        pass
    raise InputError(f"the time {time!r:.40} is not in seconds; give a number, such as time.time()")


def _encode_numpy_scalar(value: Any) -> object:
    if not hasattr(value, "item"):
        raise TypeError(f"a {type(value).__name__} is neither text nor a number")
    return value.item()


_encode_json = msgspec.json.Encoder(enc_hook=_encode_numpy_scalar).encode
