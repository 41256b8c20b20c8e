"""Plot backgrounds for each floor: the plan image, zones, walls and anchors."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke
from PIL import Image

from blepos.core.site import Anchor, Plan, Site, Zone
from blepos.research.report.document import GREY, WIDE_WIDTH_IN, WIDTH_IN, abbreviate_name

_MAX_PIXELS = 900
_MAX_LABELS = 30  # more labels would obscure the map
_WIDE_ASPECT_RATIO = 2.5  # a site above this width-to-depth ratio uses the full report width
_LABEL_GRID_SIZE = 15  # candidate positions along each side of a zone
_LABEL_STYLE: dict[str, Any] = {
    "fontsize": 8,
    "path_effects": [withStroke(linewidth=1.6, foreground="white", alpha=0.7)],  # translucent
    "in_layout": False,
}


class FloorPlans:
    """Floor backgrounds with common axis limits, which contain `xy` and all zones and anchors."""

    def __init__(self, site: Site, site_path: Path, xy: np.ndarray) -> None:
        self._site = site
        self._anchors = {a.name or id: a for id, a in site.anchors.items() if a.x is not None}
        corners = [corner for zone in site.zones.values() for corner in zone.polygon]
        xy = np.array([*xy, *corners, *((a.x, a.y) for a in self._anchors.values())])
        margin_m = 0.5 + 0.025 * np.ptp(xy, axis=0).max()
        self._low, self._high = xy.min(axis=0) - margin_m, xy.max(axis=0) + margin_m
        width_m, depth_m = self._high - self._low
        self._aspect = float(width_m / depth_m)
        self.warnings: list[str] = []
        self._images: dict[str | None, tuple[np.ndarray, tuple[float, float, float, float]]] = {}
        for name in site.floor_names:
            if plan := (site.floors[name].plan if name else None) or site.plan:
                try:
                    self._images[name] = _read_plan_image(plan, site_path.parent)
                except OSError, ValueError, Image.DecompressionBombError:
                    self.warnings.append(
                        f"The maps lack the plan {plan.image}, which could not be read. "
                        f"It should be a PNG or JPEG, with its path relative to {site_path.name}."
                    )

    def format_caption(self, text: str, floor: int) -> str:
        name = self._site.floor_names[floor]
        return f"{text}, on {name}" if name else text

    def create_figure(self, floor: int, show_labels: bool = True) -> tuple[Figure, Axes]:
        figure, axes = self.create_background_figure(floor)
        self.draw_anchors(axes, floor, self._anchors.items(), "black", show_labels)
        return figure, axes

    def create_background_figure(self, floor: int) -> tuple[Figure, Axes]:
        width_in = WIDE_WIDTH_IN if self._aspect > _WIDE_ASPECT_RATIO else WIDTH_IN
        figure = Figure((width_in, np.clip((width_in - 0.9) / self._aspect + 0.55, 1.8, 7)))
        self.draw_background(axes := figure.add_subplot(), floor)
        return figure, axes

    def draw_background(self, axes: Axes, floor: int) -> None:
        site, name = self._site, self._site.floor_names[floor]
        if name in self._images:
            overlay, extent = self._images[name]
            axes.imshow(overlay, extent=extent, zorder=1.5)
        floor_zones = {label: zone for label, zone in site.zones.items() if zone.floor == name}
        zones = [[*zone.polygon, zone.polygon[0]] for zone in floor_zones.values()]
        for label, zone in floor_zones.items() if len(floor_zones) <= _MAX_LABELS else ():
            x, y = _find_label_position(
                zone, [other for other in floor_zones.values() if other.area_m2 < zone.area_m2]
            )
            axes.text(
                x,
                y,
                abbreviate_name(label),
                ha="center",
                va="center",
                style="italic",
                **_LABEL_STYLE,
                zorder=4.5,
            )
        walls = [wall.line for wall in site.walls if wall.floor == name]
        axes.add_collection(LineCollection(zones, colors=GREY, linewidths=0.6, linestyles="--"))
        axes.add_collection(LineCollection(walls, colors="#333333", linewidths=1.5))
        axes.set(xlim=(self._low[0], self._high[0]), ylim=(self._low[1], self._high[1]))
        axes.set(xlabel="x (m)", ylabel="y (m)", aspect="equal")

    def draw_anchors(
        self,
        axes: Axes,
        floor: int,
        anchors: Iterable[tuple[str, Anchor]],
        colour: str,
        show_labels: bool,
    ) -> None:
        floor_anchors = {name: a for name, a in anchors if a.floor == self._site.floor_names[floor]}
        xy = np.array([(a.x, a.y) for a in floor_anchors.values()]).reshape(-1, 2)
        axes.scatter(xy[:, 0], xy[:, 1], 60, colour, marker="^", edgecolors="white", zorder=5)
        if show_labels and len(floor_anchors) <= _MAX_LABELS:
            for name, point in zip(floor_anchors, xy, strict=True):
                # Below the data.
                self.draw_label(axes, abbreviate_name(name), point, colour, zorder=2.5)

    def draw_label(self, axes: Axes, text: str, xy: np.ndarray, colour: str, zorder: float) -> None:
        """Draw `text` below `xy`, aligned inwards near the edges of the axes."""
        x_fraction = (xy[0] - self._low[0]) / (self._high[0] - self._low[0])
        axes.annotate(
            text,
            (xy[0], xy[1]),
            (0, -6),
            textcoords="offset points",
            ha="left" if x_fraction < 0.1 else "right" if x_fraction > 0.9 else "center",
            va="top",
            color=colour,
            zorder=zorder,
            **_LABEL_STYLE,
        )


def draw_heatmap(
    axes: Axes, xy: np.ndarray, step_m: float, values: np.ndarray, scale: ScalarMappable
) -> None:
    """Draw `values` on grid cells of size `step_m` whose centres are `xy`."""
    low = xy.min(axis=0)
    column, row = np.rint((xy - low) / step_m).astype(int).T
    grid = np.full((row.max() + 1, column.max() + 1), np.nan)
    grid[row, column] = values
    (left, bottom), (right, top) = low - step_m / 2, xy.max(axis=0) + step_m / 2
    extent = left, right, bottom, top
    axes.imshow(scale.to_rgba(grid), interpolation="nearest", origin="lower", extent=extent)


def add_colour_bar(axes: Axes, scale: ScalarMappable, label: str) -> None:
    # An inset keeps the bar as tall as the map, whatever the site's shape.
    width = 0.12 / (axes.get_position().width * axes.figure.bbox.width / axes.figure.dpi)
    axes.figure.colorbar(scale, axes.inset_axes((1 + width, 0, width, 1)), label=label)


def create_error_scale(max_error_m: float) -> ScalarMappable:
    return ScalarMappable(Normalize(0, max(max_error_m, 0.5)), "YlOrRd")


def _find_label_position(zone: Zone, smaller_zones: list[Zone]) -> np.ndarray:
    """Return the point of `zone` with the most clearance. An L's centroid can lie outside it."""
    low, high = np.min(zone.polygon, axis=0), np.max(zone.polygon, axis=0)
    steps = np.indices((_LABEL_GRID_SIZE, _LABEL_GRID_SIZE)).reshape(2, -1).T
    xy = low + (high - low) * steps / (_LABEL_GRID_SIZE - 1)
    clearance_m = np.min(
        [
            zone.compute_signed_distance_m(xy),
            *(-other.compute_signed_distance_m(xy) for other in smaller_zones),
        ],
        axis=0,
    )
    off_centre_m = np.linalg.norm(xy - (low + high) / 2, axis=1)
    return np.asarray(xy[(clearance_m - 0.01 * off_centre_m).argmax()])


def _read_plan_image(
    plan: Plan, directory: Path
) -> tuple[np.ndarray, tuple[float, float, float, float]]:
    """Return the image of `plan` as a translucent overlay, and its extent in metres."""
    with Image.open(directory / plan.image) as image:
        (width, height), (x, y) = image.size, plan.origin_pixel
        image.thumbnail((_MAX_PIXELS, _MAX_PIXELS))
        grey, opacity = np.moveaxis(np.asarray(image.convert("RGBA").convert("LA")) / 255, 2, 0)
    # Keep mostly edges, because filled shapes would darken the colours beneath.
    darkness = (1 - grey) * opacity
    edges = np.hypot(*np.gradient(darkness))
    overlay = np.zeros((*grey.shape, 4), np.uint8)
    overlay[..., 3] = np.minimum(30 * darkness + 500 * edges, 150)
    left, right, bottom, top = np.array([-x, width - x, y - height, y]) * plan.metres_per_pixel
    return overlay, (left, right, bottom, top)
