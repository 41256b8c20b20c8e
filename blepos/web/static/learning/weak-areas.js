// The areas where a model's error is largest, on the map and as a list.

import { isInside } from "../map/geometry.js";
import { LabelLayout } from "../map/labels.js";
import { camera } from "../map/camera.js";
import { colour, pixels } from "../map/pen.js";
import { isHere, set, state, view } from "../state.js";
import { badge, heading, list, row } from "../widgets.js";
import { joined, metres, spot } from "../words.js";

const RADIUS_M = 1.5;

export function drawWeakAreas(pen, areas) {
  const visibleAreas = areas.filter(({ floor }) => isHere(floor));
  const layout = new LabelLayout(pen);
  for (const centre of pixels(visibleAreas.map(({ x, y }) => [x, y]))) {
    pen.circles([centre], RADIUS_M * camera.scale).fill(colour.warn, 0.18).stroke(colour.warn, 2, 1, [5, 5]);
  }
  for (const { x, y, error_m: errorM } of visibleAreas) {
    layout.drawLabel([`${metres(errorM)} out`, metres(errorM)], camera.pixel([x, y]), [0, -16, 16], colour.ink, { size: 12 });
  }
}

export function renderWeakAreaList(areas) {
  const renderRow = ({ x, y, floor, error_m: errorM }, index) => {
    const zone = state.site.zones.find((each) => (each.floor ?? null) === (floor ?? null) && isInside([x, y], each.polygon));
    return row({
      key: index,
      title: zone?.name ?? spot([x, y]),
      detail: joined(zone && spot([x, y]), floor),
      badge: badge("point", "warn"),
      end: `${metres(errorM)} out`,
      act: floor && (() => set(view, { floor })),
    });
  };
  return areas.length > 0 && [heading("Weakest areas", "survey more there"), list("weak areas", areas.map(renderRow))];
}
