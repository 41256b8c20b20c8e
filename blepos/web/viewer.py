"""The read-only core of the web UI: a site, its floor plans and the tags' positions."""

import asyncio
from collections import Counter
from pathlib import Path

from aiohttp import web

from blepos.core.ids import normalize_anchor_id
from blepos.core.method import Model
from blepos.core.site import Plan, Site
from blepos.storage.config import Config
from blepos.web.access import AccessControl
from blepos.web.feed import Feed
from blepos.web.server import WebServer
lazy from blepos.storage.edits import plan_images  # Pillow takes 5 MB of memory


class Viewer:
    """A server and a feed that display a site to the clients that `access` admits."""

    def __init__(self, access: AccessControl, dropped: Counter[str]) -> None:
        self.access, self.feed = access, Feed()
        self.server = WebServer(self.access, self.feed, dropped)
        self.server.router.add_get("/api/plan", self._send_plan)
        self._plan_image_paths: dict[str, Path] = {}

    def publish_site(self, config: Config, site: Site | None, model: Model | None) -> None:
        """Publish `site`, `model` and the tags of `config` to the feed."""
        site = site or Site("")
        plans: dict[str | None, Plan | None] = {
            name: site.floors[name].plan if name else site.plan for name in site.floor_names
        }
        directory = Path(config.site or config.model or "").parent
        self._plan_image_paths = {
            plan.image: directory / plan.image for plan in plans.values() if plan
        }
        model_zones = model.list_zones() if model and not model.has_coordinates else None
        settings, self.feed.listed_tags = config.settings, set(config.tags)
        self.feed.update_state(
            site={
                "name": site.name,
                "floors": [
                    {"name": n, "z": site.get_floor_z(n), "plan": p} for n, p in plans.items()
                ],
                "anchors": [
                    {"key": normalize_anchor_id(id), "id": id, "anchor": anchor}
                    for id, anchor in site.anchors.items()
                ],
                "zones": [
                    {"name": name, "polygon": zone.polygon, "floor": zone.floor}
                    for name, zone in site.zones.items()
                ],
                "walls": site.walls,
                "doors": site.doors,
                "retired": [*site.get_replacement_keys()],
            },
            model=model and {"anchors": model.anchors, "rooms": model_zones},
            # The web UI identifies tags by name. The id of a tag that has an IRK is omitted.
            listed=[
                {
                    "name": name,
                    "id": None if tag.irk_bytes else tag.ids[0],
                    "away_after_s": tag.away_after_s,
                    "not_home_after_s": tag.not_home_after_s,
                    "owner": config.get_owner(name),
                }
                for name, tag in config.tags.items()
            ],
            follows_none=not (settings.names or settings.track_unlisted or settings.track_fixed),
            track_unlisted=config.track_unlisted,
            switches={"history": bool(config.history), "learning": bool(config.learning)},
        )

    async def _send_plan(self, request: web.Request) -> web.FileResponse:
        if not (path := self._plan_image_paths.get(request.query.get("image", ""))):
            raise web.HTTPNotFound
        media_type = await asyncio.to_thread(plan_images.get_media_type, path)
        return web.FileResponse(path, headers={"Content-Type": media_type})
