"""A change to an anchor, and the selection among competing hypotheses about it."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from msgspec import Struct

from blepos.core.site import Site


class Hypothesis[A](NamedTuple):
    """A possible change of `anchors`, which are keys or indices, and the evidence for it."""

    kind: Literal["moved", "swapped", "shifted"]
    anchors: tuple[A, ...]
    offset_db: float = 0.0
    log_odds: float = 0.0  # against no change
    change_time: float = 0.0
    gain_db: float = 0.0  # the tags' mean gain under the hypothesis


def find_contenders[A](
    hypotheses: Iterable[Hypothesis[A]], margin: float = 0.0, relative_margin: float = 0.0
) -> list[Hypothesis[A]]:
    """Return the best of `hypotheses`, followed by those that it does not rule out.

    It rules out those whose log-odds are lower by `margin` plus `relative_margin` times its own.
    """
    ranked = sorted(hypotheses, key=lambda hypothesis: -hypothesis.log_odds)
    return ranked[:1] + [
        hypothesis
        for hypothesis in ranked[1:]
        if hypothesis.log_odds > ranked[0].log_odds * (1 - relative_margin) - margin
    ]


class AnchorChange(Struct, frozen=True):
    """A detected change to one or more anchors. The fields are serialised.

    The kind `unclear` means that either some of `anchors` or the remaining anchors changed.
    """

    kind: Literal["added", "moved", "swapped", "shifted", "unclear"]
    anchors: tuple[str, ...]  # keys: two if swapped, one or more if unclear, otherwise one
    since: float | None = None  # None if the change predates the sample
    db: float = 0.0  # the RSSI offset, if shifted or unclear

    def __post_init__(self) -> None:
        expected_count = {"swapped": 2, "unclear": len(self.anchors)}.get(self.kind, 1)
        if not (len(self.anchors) == expected_count > 0 and abs(self.db) < 100):
            raise ValueError("an anchor change has an invalid anchor count or offset")

    @property
    def is_correctable(self) -> bool:
        """Whether the model can be corrected for this change.

        Only differences between anchors matter, so an offset is correctable whichever group caused
        it.
        """
        return self.kind != "added" and (self.kind != "unclear" or self.db != 0)

    def format_message(self, site: Site) -> str:
        """Return a message for the user, with the anchor names of `site`."""
        names = " and ".join(site.find_anchor(key)[0] for key in self.anchors)
        offset_text = f"{abs(self.db):.0f} dB {'louder' if self.db > 0 else 'fainter'}"
        match self.kind:
            case "added":
                return f"{names} is new, and has been learned from daily life."
            case "moved":
                return f"{names} seems to have been moved. Check its room or place in the site."
            case "swapped":
                return f"{names} seem to have changed places. Check them in the site."
            case "shifted":
                return f"{names} hears {offset_text} than it did. Was it turned, or covered?"
            case "unclear":
                explanation = (
                    f"Either {names} hear {offset_text}, or the others louder" if self.db else ""
                )
                return (
                    "Some anchors have changed, and the levels cannot tell which. "
                    f"{explanation or f'Look first at {names}'}."
                )
