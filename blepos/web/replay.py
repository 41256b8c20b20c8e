"""Replay in the web UI: the recording is written to a temporary history and played back."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import structlog
from msgspec.structs import replace

from blepos.core.method import Model
from blepos.core.records import Position
from blepos.core.site import Plan, Site
from blepos.errors import InputError
from blepos.storage.config import Config, WebConfig
from blepos.storage.history.backfill import make_monotonic, record_history
from blepos.storage.history.journal import Journal
from blepos.storage.history.writer import HistoryWriter
from blepos.storage.replay import ReplayBatch
from blepos.web.access import AccessControl
from blepos.web.feed import FRAME_INTERVAL_S
from blepos.web.history.queries import register_history_routes
from blepos.web.viewer import Viewer

BatchConsumer = Callable[[Iterator[ReplayBatch]], Awaitable[None]]

_YIELD_INTERVAL_S = 0.002  # after each batch, so that HTTP requests are served

log = structlog.get_logger()


class ReplayWebUi:
    """A read-only web UI for one recording."""

    def __init__(self, settings: WebConfig, directory: Path, config: Config, model: Model) -> None:
        self._viewer = viewer = Viewer(
            AccessControl(settings, directory, is_temporary=True), Counter()
        )
        viewer.access.bind_socket()
        site, missing_images = _remove_missing_plans(
            model.site, Path(config.site or config.model or "").parent
        )
        viewer.publish_site(config, site, model)
        viewer.feed.update_state(mode="replay", editable=False, missing_plans=missing_images)

    async def serve_replay(
        self,
        name: str,
        batches: Iterator[ReplayBatch],
        speed: float,
        consumer: BatchConsumer | None,
    ) -> None:
        """Serve `batches` until cancelled. `consumer` starts when the first browser connects."""
        feed, batches = self._viewer.feed, _skip_to_first_position(batches)
        feed.update_state(replay=(replay := {"name": name, "speed": speed, "is_whole": False}))
        with TemporaryDirectory(prefix="blepos-") as directory:
            path = Path(directory) / "replay.db"
            register_history_routes(self._viewer.server, feed, lambda: path)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._viewer.server.run())
                try:
                    await self._write_history(path, batches, consumer)
                except InputError as error:  # data from before the error remains viewable
                    log.error("the replay ends early", cause=str(error))
                    replay = replay | {"fault": str(error)}
                feed.update_state(replay=replay | {"is_whole": True})

    async def _write_history(
        self, path: Path, batches: Iterator[ReplayBatch], consumer: BatchConsumer | None
    ) -> None:
        with (
            closing(HistoryWriter(path)) as writer,
            closing(
                record_history(writer, Journal(None, thinned=False), make_monotonic(batches))
            ) as written_batches,
        ):
            while consumer and not self._viewer.feed.subscriber_count:  # noqa: ASYNC110
                await asyncio.sleep(FRAME_INTERVAL_S)
            await (consumer or _drain_batches)(written_batches)


async def _drain_batches(batches: Iterator[ReplayBatch]) -> None:
    for _ in batches:
        await asyncio.sleep(_YIELD_INTERVAL_S)


def _skip_to_first_position(batches: Iterator[ReplayBatch]) -> Iterator[ReplayBatch]:
    """Return `batches` from the first that has a position, or raise InputError.

    This rejects a model of another site before any browser connects.
    """
    for batch in batches:
        if any(isinstance(event, Position) for event in batch.events):
            return chain([batch], batches)
    raise InputError("the recording gives no position with this model; run it without --web")


def _remove_missing_plans(site: Site, directory: Path) -> tuple[Site, list[str]]:
    """Return `site` without the plans whose images are not in `directory`, and their names.

    A model stores the names of its site's images, but not their contents.
    """
    missing_images = []

    def keep_if_present(plan: Plan | None) -> Plan | None:
        if plan and not (directory / plan.image).is_file():
            missing_images.append(plan.image)
            return None
        return plan

    floors = {
        name: replace(floor, plan=keep_if_present(floor.plan))
        for name, floor in site.floors.items()
    }
    return replace(site, plan=keep_if_present(site.plan), floors=floors), missing_images
