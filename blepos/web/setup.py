"""HTTP routes that modify the site and the configuration."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from aiohttp import web

from blepos.application.floor_plans import PlanUploads
from blepos.application.workspace import Workspace
from blepos.errors import InputError
from blepos.storage.edits.config import ConfigEdit
from blepos.storage.edits.site import PutPlan, SiteEdit
from blepos.web.server import WebServer
lazy from blepos.storage.edits import plan_images

_UPLOAD_TIMEOUT_S = 300


class SaveOptions(msgspec.Struct, rename={"base_version": "seen"}):
    """The options of a save, from the request's query string."""

    base_version: str | None = None  # the file version that the browser was displaying
    lose_model: bool = False


class _UndoRequest(msgspec.Struct):
    change: str


class SetupRoutes:
    """Routes for site and configuration edits, undo, and floor plan uploads."""

    def __init__(self, server: WebServer, workspace: Workspace) -> None:
        self._server, self._workspace = server, workspace
        self._plan_uploads = PlanUploads(workspace)
        self.add_save_route("site", SiteEdit, self._edit_site)
        self.add_save_route(
            "config",
            ConfigEdit,
            lambda edit, save_options: workspace.edit_config(edit, save_options.base_version),
        )
        self.add_save_route(
            "undo",
            _UndoRequest,
            lambda undo, save_options: workspace.undo_change(undo.change, save_options.lose_model),
        )
        server.router.add_post("/api/plan", self._upload_plan)

    def add_save_route(
        self, path: str, request_type: Any, save: Callable[[Any, SaveOptions], Awaitable[str]]
    ) -> None:
        """Route POST `/api/<path>` to `save`, with the JSON body decoded as `request_type`."""

        async def handle_request(request: web.Request) -> web.Response:
            body = msgspec.json.decode(await request.read(), type=request_type)
            return self.make_save_response(await save(body, parse_save_options(request)))

        self._server.router.add_post(f"/api/{path}", handle_request)

    def make_save_response(self, change_id: str, **extra_fields: object) -> web.Response:
        """Return a response with `change_id`, the file versions and `extra_fields`."""
        versions = self._workspace.get_versions()
        return web.json_response({"change": change_id, "versions": versions, **extra_fields})

    async def _edit_site(self, edit: SiteEdit, save_options: SaveOptions) -> str:
        if isinstance(edit, PutPlan):
            await asyncio.to_thread(self._plan_uploads.save_image, edit.image)
        return await self._workspace.edit_site(
            edit, save_options.base_version, save_options.lose_model
        )

    async def _upload_plan(self, request: web.Request) -> web.Response:
        data = await read_upload(request, plan_images.MAX_UPLOAD_BYTES, "picture")
        image = await self._plan_uploads.add_image(data)
        return web.json_response({"image": image.name, "width": image.width})


def parse_save_options(request: web.Request) -> SaveOptions:
    return msgspec.convert(dict(request.query), SaveOptions, strict=False)


async def read_upload(request: web.Request, max_bytes: int, description: str) -> bytes:
    """Return the body of `request`, or raise InputError above `max_bytes` or on a timeout."""
    try:
        async with asyncio.timeout(_UPLOAD_TIMEOUT_S):
            return await request.clone(client_max_size=max_bytes).read()
    except web.HTTPRequestEntityTooLarge:
        raise InputError(f"the {description} is over {max_bytes / 1e6:g} MB; shrink it") from None
    except TimeoutError:
        raise InputError(f"the upload took over {_UPLOAD_TIMEOUT_S} s; try again") from None
