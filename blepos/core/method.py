"""The interface between the pipeline and a positioning method."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import singledispatch
from typing import Annotated, ClassVar, Self

from msgspec import Meta, Struct, structs

from blepos.core.ids import normalize_anchor_id
from blepos.core.readings import Readings
from blepos.core.records import Report, ZoneInfo
from blepos.core.site import Site, index_anchors_by_label
from blepos.core.tag import Tag

STEP_S = 0.5  # the maximum time that readings are buffered before a method receives them
DRIFT_ALARM_DB = 6.0


class Step(Struct, gc=False):
    """One tag's reports since its last step."""

    tag: Tag
    time: float
    elapsed_s: float  # infinite for a tag that is new to the positioner, or whose state was reset
    reports: list[Report]
    alive: Mapping[str, bool]  # by anchor key; anchors of unknown liveness are absent


class Estimate(Struct, gc=False):
    """A positioner's estimate for one step."""

    step_index: int  # index in the batch of steps
    x: float | None
    y: float | None
    accuracy: float | None
    floor: str | None
    zone: str | None  # None means ELSEWHERE
    anchor_count: int
    probability: float | None = None


class TagGain(Struct, rename={"position_count": "places"}):
    """A tag's gain relative to the survey tag. Its fields are serialised."""

    db: float
    position_count: Annotated[int, Meta(ge=0, le=1_000_000)]  # positions at which it was measured


class AnchorOffset(Struct):
    """An anchor's RSSI offset relative to the model. Its fields are serialised."""

    db: float
    model_dbm: float  # the anchor's mean RSSI in that model, used to detect a different model


class SuspectAnchors(Struct):
    """Anchors whose RSSI no longer fits the model, and which no single offset explains."""

    anchors: list[str]  # keys
    swapped: bool  # True if these two were swapped; False if the changed anchor is ambiguous


class Calibration(Struct, rename={"tag_gains": "powers", "suspects": "suspicion"}):
    """Parameters that a positioner estimates online and updates in place. Kept across restarts."""

    tag_gains: dict[str, TagGain] = {}  # by tag id
    drift: dict[str, AnchorOffset] = {}  # by anchor key
    suspects: SuspectAnchors | None = None


class Positioner(ABC):
    """Estimates positions. Per-tag state is in `Tag.get_state`, or in arrays at `Tag.slot`."""

    @abstractmethod
    def estimate_positions(self, steps: Sequence[Step]) -> Iterable[Estimate]:
        """Return an estimate for each of `steps` that has one, in order.

        The estimates must not depend on how the steps are divided among calls.
        """

    def adopt_state(self, previous: Positioner, tags: Collection[Tag]) -> bool:
        """Adopt the state of `previous` that is still valid after a reload.

        Return False if the state of `tags` must be reset.
        """
        return False


class _ModelOptions(Struct, frozen=True, kw_only=True):
    """The optional fields of `Model`, which must not precede a subclass's required fields."""

    # By anchor: the `Report.offset_db` that was subtracted from the training data, and must be from
    # every reading. Any other anchor's readings are corrected by the offset that it states now.
    stated_offsets_db: dict[str, Annotated[float, Meta(ge=-1000, le=1000)]] = {}


class Model(_ModelOptions, frozen=True):
    """The output of training and the input of positioning. Each method defines a subclass."""

    has_coordinates: ClassVar[bool] = True
    can_learn: ClassVar[bool] = True  # from unlabelled data

    site: Site
    anchors: list[str]  # keys, in the order of every array's anchor axis

    @property
    def has_survey(self) -> bool:
        """False if the model was built from the site alone, even if it was refined later."""
        return True

    def list_zones(self) -> list[ZoneInfo]:
        """Return the zones that the model can output."""
        return [ZoneInfo(name, zone.floor) for name, zone in self.site.zones.items()]

    def adapt_to_site(self, site: Site) -> Self:
        """Return a copy with the zones, names and anchor replacements of `site`.

        Raises ValueError if `site` does not match the site that the model was trained for.
        """
        replacements = {
            old: new for old, new in site.get_replacement_keys().items() if new not in self.anchors
        }
        labels = index_anchors_by_label(self.site)
        for old in replacements.keys() - self.anchors:
            if (key := labels.get(old)) in self.anchors and key not in replacements:
                id = next(id for id in self.site.anchors if normalize_anchor_id(id) == key)
                raise ValueError(f"`replaces` takes an id, and {old!r} is a name; write {id!r}")
        entries = {
            replacements.get(normalize_anchor_id(id), id): entry
            for id, entry in self.site.anchors.items()
        }
        anchors = [replacements.get(key, key) for key in self.anchors]
        updated_site = structs.replace(self.site, anchors=entries)
        offsets_db = {replacements.get(key, key): db for key, db in self.stated_offsets_db.items()}
        model = structs.replace(
            self, site=updated_site, anchors=anchors, stated_offsets_db=offsets_db
        )
        return model.transform_to_site(site)

    def transform_to_site(self, site: Site) -> Self:
        """Return a copy for `site`. A method that stores coordinates transforms them too."""
        return structs.replace(self, site=site)


@singledispatch
def create_positioner(model: Model, dropped: Counter[str], calibration: Calibration) -> Positioner:
    """Return a positioner for `model` that updates `calibration` and counts skips in `dropped`.

    Each method registers its positioner for its type of model, so that models are plain data.
    """
    raise NotImplementedError(f"no positioner is registered for {type(model).__name__}")


def collect_readings(
    steps: Sequence[Step], anchors: Mapping[str, int], dropped: Counter[str]
) -> Readings:
    """Return the readings of `steps`, one row per step. `anchors` maps keys to indices."""
    reports: list[Report] = []
    rows: list[int] = []
    for row, step in enumerate(steps):
        reports += step.reports
        rows += [row] * len(step.reports)
    return Readings.from_reports(reports, rows, anchors, dropped)
