"""The interface through which an optional component extends the web UI."""

from collections.abc import Callable
from dataclasses import dataclass, field

from blepos.application.workspace import Workspace
from blepos.web.feed import Feed
from blepos.web.server import WebServer


@dataclass(frozen=True)
class WebHooks:
    """Extension points of the web UI, which is read-only if `workspace` is None.

    Routes must be added before the service runs.
    """

    server: WebServer
    feed: Feed
    workspace: Workspace | None
    # Callbacks that are invoked every few seconds while a user is choosing a tag to add.
    on_tag_discovery: list[Callable[[], None]] = field(default_factory=list)
