"""The result type of `doctor`'s checks, and text formatting for it."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from blepos.core.ids import normalize_anchor_id
from blepos.core.site import Site
from blepos.receivers.health import get_anchor_labels

_MAX_LISTED_ITEMS = 8


class Diagnostic(NamedTuple):
    """The result of one check. The field names are the keys of `doctor --json`."""

    verdict: Literal["ok", "note", "wrong"]  # positioning still works after a note
    subject: str
    cause: str
    remedy: str = ""

    @classmethod
    def from_error(cls, subject: str, message: str) -> Diagnostic:
        """Return a failure from a `message` of the form "cause; remedy"."""
        cause, _, remedy = message.partition("; ")
        return cls("wrong", subject, cause, remedy)


def format_anchor(key: str, site: Site | None) -> str:
    """Return the name of anchor `key`, followed by its id if they differ."""
    id, display_name = get_anchor_labels(key, site)
    return display_name if normalize_anchor_id(display_name) == key else f"{display_name} ({id})"


def format_anchors(keys: Iterable[str], site: Site | None) -> str:
    """Return the anchors `keys` as a sorted, comma-separated list."""
    return format_list([format_anchor(key, site) for key in sorted(keys)])


def format_list(items: Sequence[str]) -> str:
    """Join the first `_MAX_LISTED_ITEMS` of `items`, and give the number of the others."""
    suffix = f" and {len(items) - _MAX_LISTED_ITEMS} more" if len(items) > _MAX_LISTED_ITEMS else ""
    return ", ".join(items[:_MAX_LISTED_ITEMS]) + suffix


def format_count(number: int, noun: str) -> str:
    """Return `number` followed by `noun`, in the plural unless `number` is 1."""
    return f"{number} {noun}{'s' * (number != 1)}"
