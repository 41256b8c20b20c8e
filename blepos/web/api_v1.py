"""The read-only HTTP API for programs, `/api/v1`, and its OpenAPI description."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import msgspec
from aiohttp import web
from msgspec.structs import asdict

from blepos.core.people import PersonState
from blepos.core.records import Position
from blepos.core.site import Point
from blepos.service.installation import Installation
from blepos.service.topics import Occupancy
from blepos.web.feed import Feed
from blepos.web.server import WebServer, make_json_response


class TagPosition(Position, kw_only=True):
    """A listed tag's latest position. `present` is false once the tag is away."""

    present: bool
    available: bool  # False while the tag's anchors cannot receive


class ZoneState(Occupancy, kw_only=True):
    """A zone and its occupants. `polygon` is its outline in metres, or null if it has none."""

    name: str
    floor: str | None
    polygon: list[Point] | None


class ApiError(msgspec.Struct):
    """The body of an error response."""

    error: str


_RESOURCES: frozendict[str, tuple[object, str]] = frozendict(
    positions=(list[TagPosition], "The latest position of each listed tag that has had one"),
    people=(list[PersonState], "The zone of each person whose tags have been received"),
    zones=(list[ZoneState], "The zones, with their outlines and occupants"),
)


class ApiV1Routes:
    """Serves the tags in `feed`, the current `people`, and the `occupancy` by zone name."""

    def __init__(
        self,
        server: WebServer,
        feed: Feed,
        installation: Installation,
        people: Mapping[str, PersonState],
        occupancy: Mapping[str, Occupancy],
    ) -> None:
        self._feed, self._installation, self._occupancy = feed, installation, occupancy
        handlers: dict[str, Callable[[], object]] = {
            "positions": self._list_positions,
            "people": lambda: [
                people[name] for name in installation.config.people if name in people
            ],
            "zones": self._list_zones,
            "openapi.json": build_openapi_description,
        }
        for name, handler in handlers.items():
            server.router.add_get(f"/api/v1/{name}", partial(_send_result, handler))

    def _list_positions(self) -> list[TagPosition]:
        feed = self._feed
        # After a restart, a tag occupies its restored zone before the feed has a new position.
        present_tags = set(feed.tags).union(*(zone.tags for zone in self._occupancy.values()))
        return [
            TagPosition(
                **asdict(position), present=tag in present_tags, available=feed.is_available(tag)
            )
            for tag in self._installation.config.tags
            if (position := feed.get_latest_position(tag))
        ]

    def _list_zones(self) -> list[ZoneState]:
        site, model = self._installation.site, self._installation.model
        outlines = site.zones if site else {}
        floors = dict(model.list_zones() if model else ())
        floors |= {name: zone.floor for name, zone in outlines.items()}
        return [
            ZoneState(
                **asdict(self._occupancy.get(name) or Occupancy(0, [], available=False)),
                name=name,
                floor=floor,
                polygon=outlines[name].polygon if name in outlines else None,
            )
            for name, floor in floors.items()
        ]


def build_openapi_description() -> dict[str, Any]:
    """Return the OpenAPI 3.1 description of `/api/v1`, generated from the response types."""
    (error_schema, *schemas), components = msgspec.json.schema_components(
        [ApiError, *(response_type for response_type, _ in _RESOURCES.values())],
        ref_template="#/components/schemas/{name}",
    )

    def describe_response(description: str, schema: object) -> dict[str, object]:
        return {"description": description, "content": {"application/json": {"schema": schema}}}

    errors = {
        "401": describe_response("The token is missing or wrong", error_schema),
        "403": describe_response("The Host or Origin header is not allowed", error_schema),
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "blepos", "version": "1"},
        "security": [{"token": []}],
        "paths": {
            f"/api/v1/{name}": {
                "get": {
                    "operationId": f"list_{name}",
                    "summary": summary,
                    "responses": {"200": describe_response(summary, schema), **errors},
                }
            }
            for (name, (_, summary)), schema in zip(_RESOURCES.items(), schemas, strict=True)
        },
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


async def _send_result(handler: Callable[[], object], _: web.Request) -> web.Response:
    return make_json_response(handler())
