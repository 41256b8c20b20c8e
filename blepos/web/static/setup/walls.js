// Drawing walls, and the doors in them.

import { ask } from "../dialogs.js";
import { h } from "../dom.js";
import { differing, save } from "../edits.js";
import { anchorsHere, drawAnchors } from "../map/anchors.js";
import { rounded, touched } from "../map/camera.js";
import { apart, edgesOf, nearestOn } from "../map/geometry.js";
import { partitions } from "../map/ground.js";
import { colour, pixels } from "../map/pen.js";
import { doorsHere, set, state, view, wallsHere } from "../state.js";
import { badge, button, list, note, primary, quiet, row, small } from "../widgets.js";
import { metres, spot } from "../words.js";
import { draggingCorner, snapped } from "./snap.js";

// The task is "wall" or "door". `chosen` is a wall as it was last seen, and `line` a new or a dragged wall's.
const IDLE = { task: null, chosen: null, line: null };
const tool = { ...IDLE };

const finish = () => set(tool, IDLE);
// A wall is identified by its line, since another browser's removal shifts the indices.
const isChosen = (wall) => String(wall.line) === String(tool.chosen?.line);
const line = () => tool.line ?? wallsHere().find(isChosen)?.line;
const start = (task) => () => set(tool, { ...IDLE, task, line: task === "wall" ? [] : null });

export const wallStep = {
  label: "Walls",
  isOptional: true,
  isDone: () => state.site.walls.length + state.site.doors.length > 0,
  reset: () => Object.assign(tool, IDLE),

  panel(onward) {
    if (tool.task === "door") {
      return { hint: "Tap each door, on a wall or a room's edge", needsRoom: true, actions: primary("Done", finish) };
    }
    if (tool.task === "wall") {
      return {
        hint: tool.line.length ? "Tap each corner, then finish" : "Tap where the wall starts",
        needsRoom: true,
        actions: [
          button("Cancel", finish),
          button(null, () => set(tool, { line: tool.line.slice(0, -1) }),
            { symbol: "undo", title: "Take the last corner back", disabled: !tool.line.length }),
          primary("Finish", addWall, { symbol: "check", disabled: lengthOf(tool.line) === 0 }),
        ],
      };
    }
    return {
      hint: line() && "Drag a corner to move it",
      body: [
        h("div.buttons", null,
          small("Draw a wall", start("wall"), { symbol: "plan" }),
          small("Add doors", start("door"), { symbol: "door", disabled: !partitions().length })),
        list("walls", [...wallsHere().map(wallRow), ...doorsHere().map(doorRow)]),
        note("Optional. Walls weaken the signal, and doors say where a tag can pass. Train again to use them."),
      ],
      actions: onward,
    };
  },

  tap(place) {
    if (tool.task === "wall") return set(tool, { line: [...tool.line, snapped(place, tool.line)] });
    const door = touched(doorsHere(), place, ({ at }) => at, 16);
    if (door) return editDoor(door);
    if (tool.task === "door") return addDoor(place);
    const wall = touched(wallsHere(), place, (each) => nearestOn([each.line], place)?.at ?? each.line[0]);
    set(tool, { chosen: wall ?? null });
  },

  grab(place) {
    const corners = line() ?? [];
    const index = corners.indexOf(touched(corners, place));
    return index >= 0 && draggingCorner(corners, index, (moved) => set(tool, { line: moved }), drop);
  },

  draw(pen) {
    drawAnchors(pen, anchorsHere());
    const corners = pixels(line() ?? []);
    pen.line(corners).stroke(colour.accent, 4);
    for (const pixel of corners) pen.dot(pixel, 8, colour.accent);
  },
};

const lengthOf = (corners) => edgesOf(corners).reduce((sum, edge) => sum + apart(...edge), 0);

function wallRow(wall) {
  const { index } = wall;
  return row({
    title: `Wall ${index + 1}`,
    detail: `${metres(lengthOf(wall.line))} long, takes ${wall.loss_db} dB`,
    badge: badge("plan", "muted"),
    chosen: isChosen(wall),
    act: () => set(tool, { chosen: isChosen(wall) ? null : wall }),
    after: quiet("edit", `Edit wall ${index + 1}`, () => edit("wall", wall,
      { name: "loss_db", label: "Loss in dB: 3 for plasterboard, 10 for concrete", min: 0, max: 100 })),
  });
}

function doorRow(door) {
  return row({
    title: `Door ${door.index + 1}`,
    detail: `${metres(door.width_m)} wide, at ${spot(door.at)}`,
    badge: badge("door", "accent"),
    after: quiet("edit", `Edit door ${door.index + 1}`, () => editDoor(door)),
  });
}

const editDoor = (door) => edit("door", door, { name: "width_m", label: "Width, m", min: 0.1, max: 100 });

function edit(kind, thing, field) {
  const { index, ...was } = thing;
  ask({
    title: `Change ${kind} ${index + 1}`,
    fields: [{ ...field, type: "number", value: thing[field.name], required: true }],
    submit: (values) => save("site", { edit: kind, was, ...differing(values, thing) }, `Changed the ${kind}`),
    remove: () => save("site", { edit: `remove_${kind}`, was }, `Removed the ${kind}`).then(finish),
  });
}

const addWall = () => save("site", { edit: "wall", line: tool.line, floor: view.floor }, "Added a wall").then(finish);

function addDoor(place) {
  const foot = touched([nearestOn(partitions(), place)], place, ({ at }) => at);
  if (!foot) throw new Error("A door is in a wall or on a room's edge; tap nearer to one");
  return save("site", { edit: "door", at: rounded(foot.at), floor: view.floor }, "Added a door");
}

async function drop() {
  const { chosen, line: moved } = tool;
  if (chosen === null) return;
  const { loss_db, floor } = chosen;
  try {
    await save("site", { edit: "wall", was: { line: chosen.line, loss_db, floor }, line: moved }, "Changed the wall");
    if (tool.chosen === chosen) tool.chosen = { ...chosen, line: moved };
  } finally {
    if (tool.line === moved) set(tool, { line: null });
  }
}
