"""The interactive terminal interface of `blepos survey`."""

import asyncio
import sys
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from blepos.application.survey.recording import FixedLabelRecording
from blepos.core.ids import normalize_anchor_id
from blepos.core.records import Location, ZoneInfo
from blepos.core.site import Site
from blepos.errors import InputError
from blepos.receivers.health import AnchorHealthMonitor
from blepos.receivers.inputs import DecodedInput
from blepos.service.clock import Clock
from blepos.service.inputs import Inputs
from blepos.storage.config import Config
from blepos.storage.survey.directory import SurveyDirectory

_REDRAW_INTERVAL_S = 0.1
_MAX_TAGS_IN_MESSAGE = 5
_KEY_HELP = "At each place, press Enter. Or type s to skip, u to undo, q to stop."


class TerminalSurvey:
    """Records survey entries of `tag` into `directory`, with prompts on the terminal."""

    def __init__(
        self,
        config: Config,
        site: Site | None,
        directory: SurveyDirectory,
        tag: str,
        min_duration_s: float | None,
    ) -> None:
        self._site, self._directory, self._tag, self._min_duration_s = (
            site or Site(""),
            directory,
            tag,
            min_duration_s,
        )
        self._tag_id = config.resolve_tag_id(tag)
        self._on_rig = not config.has_receivers
        self._clock, self._anchor_monitor = Clock(), AnchorHealthMonitor()
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._recording: FixedLabelRecording | None = None
        self._report_counts_by_tag = Counter[str]()
        self.inputs = Inputs(config, site, self._handle_input, Counter(), self._clock, retry=False)
        self.interrupted = False

    async def record_target(self, target: Location | ZoneInfo) -> None:
        """Record the tag at `target` until there is enough data, showing progress and warnings."""
        expected_anchors = {*map(normalize_anchor_id, self._site.anchors)}
        expected_anchors.update(*(entry.anchors for entry in self._directory.list_entries()))
        recording = FixedLabelRecording(
            self._directory,
            self._tag_id,
            target,
            self._clock.now(),
            self._on_rig,
            self._min_duration_s,
        )
        self._recording, self.interrupted, previous_warnings = recording, True, set[str]()
        bar = Progress(console=self._console, transient=True, disable=not sys.stderr.isatty())
        with closing(recording), bar:
            task = bar.add_task(escape(_format_target(target)), total=1)
            try:
                while not recording.is_complete:
                    await asyncio.sleep(_REDRAW_INTERVAL_S)
                    bar.update(task, completed=recording.progress)
                    warnings = set(self._iter_warnings(recording, expected_anchors))
                    for warning in sorted(warnings - previous_warnings):
                        self._console.print(f"Warning: {warning}", style="yellow")
                    previous_warnings = warnings
            finally:
                self._recording = None
        self.interrupted = False
        summary = (
            f"{recording.report_counts.total()} reports from {len(recording.report_counts)} anchors"
        )
        self._console.print(f"Saved {_format_target(target)} in {self._directory.path}: {summary}.")

    async def run_guided_survey(self, targets: Sequence[Location | ZoneInfo]) -> None:
        """Prompt for each of `targets` in turn.

        Completed targets are read from the survey directory, so repeating the command resumes the
        survey.
        """
        input_lines, skipped = _start_stdin_reader(), set[Location | ZoneInfo]()
        self._console.print(_KEY_HELP)
        while remaining := [
            target for target in self._get_remaining_targets(targets) if target not in skipped
        ]:
            progress_label = f"{len(targets) - len(remaining) + 1} of {len(targets)}"
            self._console.print(
                f"[{progress_label}] Stand at {_format_target(remaining[0])}: ", end=""
            )
            try:
                match (await input_lines.get()).strip().lower():
                    case "":
                        await self.record_target(remaining[0])
                    case "s":
                        skipped.add(remaining[0])
                    case "u":
                        self._console.print(f"Set {self._directory.undo_entry().path.name} aside.")
                    case "q":
                        self._console.print("The same command goes on from here.")
                        return
                    case _:
                        self._console.print(_KEY_HELP)
            except InputError as error:
                self._console.print(str(error), style="red")
        self._console.print(f"The grid is done. Next: blepos train {self._directory.path} …")

    def _get_remaining_targets(
        self, targets: Sequence[Location | ZoneInfo]
    ) -> list[Location | ZoneInfo]:
        point_entries = (
            e for e in self._directory.list_entries() if e.kind == "point" and e.finished
        )
        surveyed_points = {point for entry in point_entries for point in entry.positions}
        return [target for target in targets if target not in surveyed_points]

    def _handle_input(self, decoded_input: DecodedInput) -> None:
        self._anchor_monitor.handle_input(decoded_input)
        if len(self._report_counts_by_tag) < 1000:
            self._report_counts_by_tag.update(report.tag for report in decoded_input.reports)
        if self._recording:
            self._recording.handle_input(decoded_input)

    def _iter_warnings(
        self, recording: FixedLabelRecording, expected_anchors: set[str]
    ) -> Iterator[str]:
        """Yield warnings about an inactive tag or anchor. Raise InputError if the tag is lost."""
        now = self._clock.now()
        if recording.is_tag_lost(now):
            detected_tags = (
                ", ".join(
                    tag for tag, _ in self._report_counts_by_tag.most_common(_MAX_TAGS_IN_MESSAGE)
                )
                or "none"
            )
            raise InputError(
                f"the tag {self._tag} is not heard; check its id and battery, and the anchors' "
                f"filter (tags heard: {detected_tags})"
            )
        if recording.is_tag_inactive(now):
            yield f"the tag {self._tag} is silent"
        for key in recording.get_inactive_anchors(self._anchor_monitor, expected_anchors, now):
            yield f"the anchor {self._site.find_anchor(key)[0]} is silent"


def _format_target(target: Location | ZoneInfo) -> str:
    text = target.zone if isinstance(target, ZoneInfo) else f"({target.x:g}, {target.y:g})"
    return f"{text} on {target.floor}" if target.floor else text


def _start_stdin_reader() -> asyncio.Queue[str]:
    """Return a queue of standard input's lines, filled by a daemon thread. EOF gives `q`."""
    loop, lines = asyncio.get_running_loop(), asyncio.Queue[str]()

    def read_lines() -> None:
        for line in open(sys.stdin.fileno(), "rb", buffering=0, closefd=False):  # noqa: SIM115
            loop.call_soon_threadsafe(lines.put_nowait, line.decode(errors="replace"))
        loop.call_soon_threadsafe(lines.put_nowait, "q")

    threading.Thread(target=read_lines, daemon=True).start()
    return lines
