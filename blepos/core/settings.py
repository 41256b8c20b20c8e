"""Pipeline settings: which tags are tracked, and at what interval."""

from dataclasses import dataclass, field, replace

from blepos.core.records import Report


@dataclass(frozen=True)
class Settings:
    """The pipeline's intervals, timeouts and tag filter."""

    interval_s: float = 0.5
    wait_s: float = 0.05
    away_after_s: float | None = None  # None derives it from the report interval of a tag's anchors
    names: dict[str, str] = field(default_factory=dict)  # of the listed tags, by id
    track_unlisted: bool = True
    track_fixed: bool = False  # track the unlisted tags whose id does not rotate
    require_entry: bool = False  # hide an unlisted tag until it has been inside the site
    away_after_s_by_tag: dict[str, float] = field(default_factory=dict)  # by id

    def hide_passers_by(self) -> Settings:
        """Return these settings with `require_entry` set, unless all tags are requested."""
        return replace(self, require_entry=not self.track_unlisted)

    def is_tracked(self, report: Report) -> bool:
        """Return whether the tag of `report` is tracked."""
        return (
            self.track_unlisted
            or report.tag in self.names
            or (self.track_fixed and not report.rotates)
        )
