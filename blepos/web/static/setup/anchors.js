// Putting anchors in their places: by a tap, by dragging, or by their coordinates.

import { attempt } from "../dialogs.js";
import { byId } from "../dom.js";
import { save } from "../edits.js";
import { anchorsHere, drawAnchors, placeOf } from "../map/anchors.js";
import { camera, rounded, touched } from "../map/camera.js";
import { colour } from "../map/pen.js";
import { anchors, hasMap, isPlaced, set, shortId, state, view } from "../state.js";
import { badge, button, list, note, primary, quiet, row } from "../widgets.js";
import { dbm, joined, spot } from "../words.js";
import { askRooms, editAnchor } from "./anchor-forms.js";
import { portRows, receiversRow } from "./receivers.js";

const tool = { chosen: null, held: null }; // a key, and an anchor with where it is being dragged

/** The one that a tap on the map would place. */
function armed() {
  const all = anchors();
  return all.find(({ key }) => key === tool.chosen) ?? all.find((a) => !isPlaced(a) && a.key !== tool.held?.key);
}

export const anchorStep = {
  label: "Receivers",
  isDone: () => anchors().length > 0 && anchors().every((anchor) => isPlaced(anchor) || (anchor.zone && !hasMap())),
  reset: () => Object.assign(tool, { chosen: null, held: null }),

  panel(onward) {
    const [all, next] = [anchors(), armed()];
    const name = () => askRooms(() => set(view, { step: "Tags" }));
    const rooms = all.length > 1 && !hasMap() && (this.isDone() ? button("Rooms", name) : primary("Say which room each is in", name));
    return {
      hint: next ? `Tap where ${shortId(next.label)} is${rooms ? ", or say its room" : ""}` : all.length > 0 && "Drag a receiver to move it",
      body: [
        list("anchors", all.map((anchor) => anchorRow(anchor, anchor.key === next?.key))),
        note(all.length
          ? "Which is which? Hold a tag against a receiver, and its row names that tag."
          : "No receiver has reported yet. Switch them on, and they appear here."),
        state.inputs && list("inputs", [receiversRow(), ...portRows()]),
      ],
      actions: this.isDone() ? [rooms, onward] : [onward, rooms],
    };
  },

  tap(place) {
    const anchor = touched(anchorsHere(), place, placeOf, 16);
    if (anchor) return editAnchor(anchor);
    if (!armed() || (tool.held && touched([tool.held], place, placeOf))) return; // it is still being saved
    hold(armed(), place);
    return drop();
  },

  grab(place) {
    const anchor = touched(anchorsHere(), place, placeOf);
    return anchor && { at: placeOf(anchor), move: (to) => hold(anchor, to), drop };
  },

  draw(pen) {
    const { held } = tool;
    if (held) pen.circles([camera.pixel(placeOf(held))], 34).fill(colour.accent, 0.15).stroke(colour.accent, 1);
    drawAnchors(pen, [...anchorsHere().filter(({ key }) => key !== held?.key), ...(held ? [held] : [])], true);
  },
};

function anchorRow(anchor, isArmed) {
  const nearest = state.heard.filter((tag) => tag.anchor === anchor.key).sort((a, b) => b.level_dbm - a.level_dbm)[0];
  return row({
    key: anchor.key,
    title: anchor.label,
    detail: joined(
      isPlaced(anchor) ? joined(anchor.floor, spot(placeOf(anchor))) : anchor.zone ? `In ${anchor.zone}` : "Not placed",
      anchor.look === "bad" ? "silent" : nearest && `${shortId(nearest.tag)} at ${dbm(nearest.level_dbm)}`,
    ),
    badge: badge("anchor", `draggable ${anchor.look}`, draggingOut(anchor)),
    chosen: isArmed,
    act: () => set(tool, { chosen: isArmed ? null : anchor.key }),
    after: quiet("edit", `Edit ${anchor.label}`, () => editAnchor(anchor)),
  });
}

/** From its row onto the map. */
function draggingOut(anchor) {
  return {
    onpointerdown: (event) => event.currentTarget.setPointerCapture(event.pointerId),
    onpointermove(event) {
      if (!event.currentTarget.hasPointerCapture(event.pointerId)) return;
      const { left, top } = byId("map").getBoundingClientRect();
      const pixel = [event.clientX - left, event.clientY - top];
      if (camera.sees(pixel)) hold(anchor, camera.place(pixel));
      else set(tool, { held: null });
    },
    onpointerup: () => tool.held?.key === anchor.key && attempt(drop),
    onclick: (event) => tool.held && event.stopPropagation(),
  };
}

function hold(anchor, place) {
  const [x, y] = rounded(place);
  set(tool, { chosen: null, held: { ...anchor, x, y, floor: view.floor } });
}

async function drop() {
  const { held } = tool;
  const { id, x, y, floor, label } = held;
  try {
    await save("site", { edit: "anchor", id, x, y, floor }, `Placed ${shortId(label)}`);
  } finally {
    if (tool.held === held) set(tool, { held: null });
  }
}
