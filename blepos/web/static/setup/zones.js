// Drawing zones corner by corner, and changing them.

import { ask } from "../dialogs.js";
import { save } from "../edits.js";
import { anchorsHere, drawAnchors } from "../map/anchors.js";
import { touched } from "../map/camera.js";
import { area, isInside, isTangled } from "../map/geometry.js";
import { colour, pixels } from "../map/pen.js";
import { set, state, view, zoneHue, zonesHere } from "../state.js";
import { button, huedBadge, list, note, primary, quiet, row } from "../widgets.js";
import { draggingCorner, snapped } from "./snap.js";

// A saved zone's corners are always the site's. `corners` are a new zone's, or those of a drag.
const IDLE = { corners: null, chosen: null };
const tool = { ...IDLE };

const isDrawing = () => tool.corners && tool.chosen === null;
const corners = () => tool.corners ?? zonesHere().find(({ name }) => name === tool.chosen)?.polygon;
const isZone = (polygon) => area(polygon) > 0 && !isTangled(polygon);

export const zoneStep = {
  label: "Rooms",
  isDone: () => state.site.zones.length > 0,
  reset: () => Object.assign(tool, IDLE),

  panel(onward) {
    const rows = list("zones", zonesHere().map(zoneRow));
    if (isDrawing()) {
      const { corners } = tool;
      const hints = ["Tap a corner of the room", "Tap the next corner, or the opposite one"];
      return {
        hint: hints[corners.length] ?? (isTangled(corners) ? "Edges cross: add or drag a corner" : "Tap more corners, or finish"),
        needsRoom: true,
        body: [note("Two opposite corners make a rectangle. Corners snap into line with others."), rows],
        actions: [
          button("Cancel", () => set(tool, IDLE)),
          button(null, () => set(tool, { corners: corners.slice(0, -1) }),
            { symbol: "undo", title: "Take the last corner back", disabled: !corners.length }),
          primary("Finish", nameNew, { symbol: "check", disabled: !isZone(outline()) }),
        ],
      };
    }
    const draw = (this.isDone() ? button : primary)(
      "Draw a room", () => set(tool, { corners: [], chosen: null }), { symbol: "plus" });
    return {
      hint: corners() && "Drag a corner to move it",
      body: rows || note("Draw each room or area that a tag can be said to be in. They also show where to survey."),
      actions: this.isDone() ? [draw, onward] : [onward, draw],
    };
  },

  tap(place) {
    if (!isDrawing()) {
      const around = zonesHere().filter(({ polygon }) => isInside(place, polygon));
      return choose(around.sort((a, b) => area(a.polygon) - area(b.polygon))[0]?.name);
    }
    const { corners } = tool;
    if (corners.length > 2 && touched(corners, place, undefined, 14) === corners[0]) return isZone(corners) && nameNew();
    set(tool, { corners: [...corners, snapped(place, corners)] });
  },

  grab(place) {
    const line = corners() ?? [];
    const index = line.indexOf(touched(line, place));
    return index >= 0 && draggingCorner(line, index, (moved) => set(tool, { corners: moved }), drop);
  },

  draw(pen) {
    drawAnchors(pen, anchorsHere());
    if (!corners()) return;
    const paint = isTangled(outline()) ? colour.bad : colour.accent;
    pen.line(pixels(outline()), true).fill(paint, 0.16).stroke(paint, 2);
    for (const pixel of pixels(corners())) pen.dot(pixel, 8, paint);
  },
};

function zoneRow({ name, polygon }) {
  return row({
    title: name,
    detail: `${area(polygon).toFixed(1)} m²`,
    badge: huedBadge("zone", zoneHue(name)),
    chosen: name === tool.chosen,
    act: () => choose(name === tool.chosen ? null : name),
    after: quiet("edit", `Edit ${name}`, () => rename(name)),
  });
}

const choose = (name) => set(tool, { corners: null, chosen: name ?? null });

function outline() {
  if (corners().length !== 2) return corners();
  const [[x0, y0], [x1, y1]] = corners();
  return [[x0, y0], [x1, y0], [x1, y1], [x0, y1]];
}

async function drop() {
  const { chosen: name, corners: polygon } = tool;
  if (name === null) return;
  try {
    await save("site", { edit: "zone", name, was: name, polygon }, `Changed ${name}`);
  } finally {
    if (tool.corners === polygon) set(tool, { corners: null });
  }
}

const nameField = (value) => ({ name: "name", label: "Name", value, placeholder: "kitchen", required: true });

function nameNew() {
  ask({
    title: "Name the room",
    fields: [nameField()],
    async submit({ name }) {
      await save("site", { edit: "zone", name, polygon: outline(), floor: view.floor }, `Saved ${name}`);
      set(tool, IDLE);
    },
  });
}

function rename(was) {
  ask({
    title: `Room ${was}`,
    fields: [nameField(was)],
    submit: ({ name }) => save("site", { edit: "zone", name, was }, `Renamed ${was}`),
    remove: () => save("site", { edit: "remove_zone", name: was }, `Removed ${was}`),
  });
}
