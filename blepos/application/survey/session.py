"""Survey sessions that a remote client controls: one point, zone or walk at a time.

The client is a phone whose screen may lock and whose connection may drop. Each tap therefore
carries its own timestamp, and a recording is written to the `doubtful` directory and moved into the
survey only after it has been validated.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Literal, Protocol

from msgspec import Meta, Struct

from blepos.application.survey.recording import FixedLabelRecording, WalkRecording
from blepos.application.workspace import Workspace
from blepos.async_utils import wait_for_first
from blepos.core.records import Location, ZoneInfo
from blepos.core.site import Metres, Site
from blepos.errors import InputError
from blepos.receivers.inputs import DecodedInput
from blepos.storage.edits.names import validate_name
from blepos.storage.survey.directory import SurveyDirectory
from blepos.storage.survey.zones import ZoneNameResolver

MAX_TAP_DELAY_S = 2.0  # after this delay, the user may have moved away
HEARTBEAT_TIMEOUT_S = 4.0  # the web UI sends a heartbeat every second
HIDDEN_TIMEOUT_S = 1.5  # long enough for a reload, too short to change position

_POLL_INTERVAL_S = 0.2


class Coordinates(Struct):
    x: Metres
    y: Metres


class BeginRequest(Struct):
    """A request to start a recording.

    With `zone`, the tag is carried around that zone. Otherwise it is stationary at `at`, or starts
    a `walk` there.
    """

    tag: str
    at: Coordinates | None = None
    zone: str | None = None
    floor: str | None = None
    walk: bool = False
    seconds: Annotated[float, Meta(ge=0.5, le=600)] | None = None
    time: float | None = None  # of the tap, on the service's clock; the recording's id
    browser: Annotated[str, Meta(max_length=40)] | None = None


class RecordingRequest(Struct, kw_only=True, rename={"recording_id": "take"}):
    """The base of the requests that refer to a recording."""

    recording_id: float | None = None  # None selects the active recording
    time: float | None = None


class HeartbeatRequest(RecordingRequest):
    """A periodic confirmation that the browser is displaying the recording."""

    is_hidden: bool = False


class WaypointRequest(RecordingRequest):
    """A request to add a waypoint to a walk."""

    x: Metres
    y: Metres
    after: float | None = None  # the previous tap's time, unless the web UI was hidden since


class EndRequest(RecordingRequest):
    """A request to end a recording, and to `keep` or discard it."""

    keep: bool


class MoveEntriesRequest(Struct):
    """A request to move the survey entries `numbers` to the directory `to`."""

    numbers: list[int]
    to: Literal["survey", "doubtful", "undone"]


# Moves the demo's simulated tag to a label, walking if the flag is set. None releases the tag.
MoveTagCallback = Callable[[str, Location | ZoneInfo | None, bool], Awaitable[None]]


@dataclass
class SurveySession:
    """A recording and the state of the browser that started it."""

    recording: FixedLabelRecording | WalkRecording
    request: BeginRequest
    id: float
    last_tap_time: float  # on the service's clock
    heartbeat_deadline: float = 0.0  # when the browser's next heartbeat is due
    missed_heartbeat: bool = False
    fault: str | None = None
    note: str | None = None
    is_closed: bool = False


class SurveyOutcome(Struct, rename={"session_id": "take", "reason": "why"}):
    """How a session ended: its entry `numbers`, and the directory that they went `to`."""

    session_id: float
    browser: str | None
    numbers: list[int]
    to: Literal["survey", "doubtful", "undone"]
    reason: str | None
    left_out_s: int  # the duration of a walk's discarded segments


class SurveyListener(Protocol):
    """Displays the state of a `SurveyController`."""

    def publish_session(self, session: SurveySession) -> None:
        """Display the progress of the active `session`."""

    async def publish_entries(self, **state: SurveyOutcome | None) -> None:
        """Display the survey's entries, together with any change of `take` or `outcome`."""


class SurveyController:
    """Runs at most one session at a time, and moves its entries within `workspace`'s survey.

    `get_time` returns the time on the input records' clock. `describe_input_fault` returns why no
    input can arrive, or None.
    """

    def __init__(
        self,
        workspace: Workspace,
        get_time: Callable[[], float],
        describe_input_fault: Callable[[], str | None],
        listener: SurveyListener,
        move_tag: MoveTagCallback | None = None,
    ) -> None:
        self._workspace, self._installation = workspace, workspace.installation
        self._get_time, self._describe_input_fault = get_time, describe_input_fault
        self._listener, self._move_tag = listener, move_tag
        self.directory = SurveyDirectory(workspace.survey_path)
        self.rejection_reasons: dict[int, str] = {}  # by entry number
        self._latest_session: SurveySession | None = None
        self._lock = asyncio.Lock()

    async def run(self) -> None:
        self._workspace.survey_is_stale.set()
        await wait_for_first(self._monitor_recording(), self._publish_entries_when_stale())

    def handle_input(self, decoded_input: DecodedInput) -> None:
        if (session := self.get_active_session()) and not session.fault:
            try:
                session.recording.handle_input(decoded_input)
            except OSError as error:
                session.fault = _describe_disk_error(error)

    def get_active_session(self, id: float | None = None) -> SurveySession | None:
        """Return the active session, provided that `id` is None or matches it."""
        session = self._latest_session
        return session if session and not session.is_closed and id in (None, session.id) else None

    async def begin_recording(self, request: BeginRequest) -> None:
        config = self._installation.config
        tag, label = config.resolve_tag_id(request.tag), self._resolve_label(request)
        async with self._lock:
            self._workspace.reject_if_surveying()
            id = request.time or self._get_time()
            if abs(delay_s := self._get_time() - id) > MAX_TAP_DELAY_S:
                raise InputError(f"that tap took {delay_s:.0f} s to arrive, so it was not used")
            if not config.serial and self._describe_input_fault():
                raise InputError("the MQTT broker cannot be reached, so nothing can be recorded")
            await self._move_simulated_tag(tag, label)
            directory, now, on_rig = (
                self.directory.quarantined,
                self._get_time(),
                not config.has_receivers,
            )
            recording: FixedLabelRecording | WalkRecording
            if request.walk and isinstance(label, Location):
                recording = WalkRecording(directory, tag, label, now, on_rig)
            else:
                recording = FixedLabelRecording(directory, tag, label, now, on_rig, request.seconds)
            self._latest_session = SurveySession(recording, request, id, id)
            self._workspace.is_surveying = True
            self._listener.publish_session(self._latest_session)

    async def handle_heartbeat(self, request: HeartbeatRequest) -> None:
        if session := self.get_active_session(request.recording_id):
            now = self._get_time()
            session.missed_heartbeat |= now > (
                session.heartbeat_deadline or session.id + HEARTBEAT_TIMEOUT_S
            )
            session.heartbeat_deadline = now + (
                HIDDEN_TIMEOUT_S if request.is_hidden else HEARTBEAT_TIMEOUT_S
            )

    async def add_waypoint(self, tap: WaypointRequest) -> None:
        async with self._lock:
            session = self.get_active_session(tap.recording_id)
            if not session or not isinstance(walk := session.recording, WalkRecording):
                raise InputError("no walk is under way any more, so that tap was not used")
            time = tap.time or self._get_time()
            if tap.time and time <= session.last_tap_time:  # a retry after a lost response
                return
            is_contiguous = not tap.time or tap.after == session.last_tap_time
            session.last_tap_time, point = time, Location(tap.x, tap.y, session.request.floor)
            try:
                if self._move_tag:  # the simulated tag starts walking only after the tap
                    walk.add_waypoint(walk.paths[-1][-1], self._get_time())
                    await self._move_tag(walk.tag, point, True)
                    time, is_contiguous = math.inf, True
                session.note = await asyncio.to_thread(
                    walk.add_waypoint, point, min(time, self._get_time()), is_contiguous
                )
            except OSError as error:
                session.fault = _describe_disk_error(error)
            self._listener.publish_session(session)

    async def end_recording(self, request: EndRequest) -> None:
        async with self._lock:
            if session := self.get_active_session(request.recording_id):
                await self._close_session(session, request.keep, request.time)
            elif (
                (session := self._latest_session)
                and session.id == request.recording_id
                and not request.keep
            ):
                # It ended while the request was in transit.
                await self._close_session(session, keep=False)

    async def move_entries(self, request: MoveEntriesRequest) -> None:
        directory = self.directory
        destination = {
            "survey": directory,
            "doubtful": directory.quarantined,
            "undone": directory.undone,
        }[request.to]
        async with self._lock:
            self._workspace.reject_if_surveying()
            floors = (self._installation.site or Site("")).floor_names
            for entry in await asyncio.to_thread(directory.find_entries, request.numbers):
                if destination is directory and entry.floor not in (None, *floors):
                    raise InputError(f"there is no floor {entry.floor!r} any more; add it first")
            for number in request.numbers:
                await asyncio.to_thread(directory.move_entry, number, destination)
            await self._listener.publish_entries(outcome=None)

    def _resolve_label(self, request: BeginRequest) -> Location | ZoneInfo:
        """Return the point or zone that `request` specifies, validated against the site."""
        site = self._installation.site or Site("")
        if request.floor not in site.floor_names:
            raise InputError(f"there is no floor {request.floor!r}; look again")
        if request.zone is not None:
            zone_info, names = (
                ZoneInfo(validate_name(request.zone), request.floor),
                ZoneNameResolver(site),
            )
            try:
                return names.zones[names.add_zone(zone_info, self.directory.path)]
            except InputError as error:
                raise InputError(str(error).removeprefix(f"{self.directory.path}: ")) from None
        if not request.at:
            raise InputError("say where the tag is: at a spot, or in a zone")
        return Location(request.at.x, request.at.y, request.floor)

    async def _move_simulated_tag(self, tag: str, label: Location | ZoneInfo | None) -> None:
        if self._move_tag:
            await self._move_tag(tag, label, False)

    async def _monitor_recording(self) -> None:
        try:
            while True:
                await asyncio.sleep(_POLL_INTERVAL_S)
                if (session := self.get_active_session()) and not self._lock.locked():
                    async with self._lock:
                        await self._check_session(session)
        finally:
            with suppress(OSError):
                if session := self.get_active_session():
                    session.is_closed = True  # input can arrive until the service has stopped
                    session.recording.close()

    async def _check_session(self, session: SurveySession) -> None:
        """Close `session` if it is complete or has failed; otherwise publish its progress."""
        recording, now = session.recording, self._get_time()
        if recording.is_tag_lost(now):
            session.fault = (
                self._describe_input_fault() or "The tag was not heard. Is it switched on?"
            )
        elif isinstance(recording, WalkRecording) and recording.is_abandoned(now):
            session.fault = "No turn was tapped for ten minutes."
        if session.fault or recording.is_complete:
            await self._close_session(session, keep=True)
        else:
            self._listener.publish_session(session)

    async def _close_session(
        self, session: SurveySession, keep: bool, time: float | None = None
    ) -> None:
        """End `session` at `time`, and publish the outcome.

        Its entries are discarded unless `keep` is true, and remain in `doubtful` if there is a
        rejection reason.
        """
        recording, directory, session.is_closed = session.recording, self.directory, True
        rejection_reason, missed_heartbeat = (
            session.fault,
            session.missed_heartbeat or self._get_time() > session.heartbeat_deadline,
        )
        if (
            missed_heartbeat
            and session.request.browser
            and isinstance(recording, FixedLabelRecording)
        ):
            rejection_reason = (
                rejection_reason or "The page was out of sight or out of reach meanwhile."
            )
        end_time = min(time or math.inf, self._get_time())
        try:
            await asyncio.to_thread(recording.close, None if session.fault else end_time)
            for number in recording.entry_numbers if not (keep and rejection_reason) else ():
                await asyncio.to_thread(
                    directory.move_entry, number, directory if keep else directory.undone
                )
        except OSError as error:
            rejection_reason = _describe_disk_error(error)
        self.rejection_reasons |= (
            dict.fromkeys(recording.entry_numbers, rejection_reason) if rejection_reason else {}
        )
        self._workspace.is_surveying = False
        await self._move_simulated_tag(recording.tag, None)
        numbers = recording.entry_numbers
        outcome = SurveyOutcome(
            session.id,
            session.request.browser,
            numbers,
            "undone" if not keep else "doubtful" if rejection_reason else "survey",
            rejection_reason or (None if numbers else self._describe_input_fault()),
            round(recording.discarded_s) if isinstance(recording, WalkRecording) else 0,
        )
        await self._listener.publish_entries(take=None, outcome=outcome)

    async def _publish_entries_when_stale(self) -> None:
        while await self._workspace.survey_is_stale.wait():
            self._workspace.survey_is_stale.clear()
            async with self._lock:
                await self._listener.publish_entries()


def _describe_disk_error(error: OSError) -> str:
    return f"The survey could not be saved ({error.strerror}). Check the disk."
