// The floor plan: choosing a picture, its scale from two points, and where 0, 0 is.

import { request } from "../api.js";
import { ask, chooseFile } from "../dialogs.js";
import { h } from "../dom.js";
import { save } from "../edits.js";
import { anchorsHere, drawAnchors } from "../map/anchors.js";
import { camera, touched } from "../map/camera.js";
import { apart } from "../map/geometry.js";
import { colour, pixels } from "../map/pen.js";
import { draft, picture, planFault } from "../map/plans.js";
import { changed, floor, hasFloors, isHere, set, state, view, wallsHere, zonesHere } from "../state.js";
import { badge, button, card, list, notice, primary, quiet, row, small } from "../widgets.js";
import { metres, sentence } from "../words.js";
import { siteRows } from "./site.js";

const GUESSED_WIDTH_M = 20;
const SAME_SHAPE = 0.01; // a picture within this share of the old one's shape is taken to show the same
const PICTURES = "image/png,image/jpeg,image/webp,image/gif";

const tool = { task: null, ends: [], file: null, upload: null }; // the task is "scale", "origin" or "align"

const isSurveyed = () => state.survey.entries.some((entry) => entry.places.length && isHere(entry.floor));
const isFurnished = () => anchorsHere().length + zonesHere().length + wallsHere().length > 0 || isSurveyed();

export const planStep = {
  label: "Plan",
  isDone: () => Boolean(floor().plan),

  reset() {
    tool.upload?.abort();
    Object.assign(tool, { task: null, ends: [], file: null, upload: null });
    Object.assign(draft, { bitmap: null, isToScale: false });
  },

  panel(onward) {
    const cancel = button("Cancel", finish);
    const task = (hint, title, text, ...actions) =>
      ({ hint, needsRoom: true, body: card(title, null, h("p", null, text)), actions: [cancel, actions] });
    if (tool.task === "scale") {
      const hints = ["Scale: tap one end of a known length", "Now tap its other end", "Drag the ends to adjust them"];
      return task(hints[tool.ends.length], "Set the scale",
        "Pick two points far apart, such as the ends of a long wall. Zoom in to be exact.",
        primary("Enter the length", askLength, { symbol: "ruler", disabled: tool.ends.length < 2 }));
    }
    if (tool.task === "origin") {
      return task("Tap the point that is 0, 0", "Set the origin",
        "Coordinates count from here. To line floors up, pick the same corner of the building on each.");
    }
    if (tool.task === "align") {
      return task(tool.upload ? "Uploading…" : "Drag the picture until it lines up", "Line the picture up",
        "Receivers, rooms and the survey stay where they are.",
        button("Scale", () => set(tool, { task: "scale", ends: [] }), { symbol: "ruler", disabled: Boolean(tool.upload) }),
        primary("Save", () => upload(new AbortController()), { symbol: "check" }));
    }
    return {
      body: [notice(sentence(planFault())), floor().plan ? present() : invitation(), siteRows()],
      actions: floor().plan ? onward : [onward, primary("Choose a picture", choose, { symbol: "upload" })],
    };
  },

  tap(place) {
    if (tool.task === "origin") return askOrigin(place);
    if (tool.task === "scale" && tool.ends.length < 2) set(tool, { ends: [...tool.ends, place] });
  },

  grab(place) {
    if (tool.task === "align") return { at: draft.corner, move: (corner) => set(draft, { corner }), drop() {} };
    const index = tool.ends.indexOf(touched(tool.ends, place));
    return index >= 0 && { at: tool.ends[index], move: (to) => set(tool.ends, { [index]: to }), drop() {} };
  },

  draw(pen) {
    if (!draft.bitmap || draft.isToScale) drawAnchors(pen, anchorsHere());
    const ends = pixels(["origin", "align"].includes(tool.task) && !tool.ends.length ? [[0, 0]] : tool.ends);
    pen.line(ends).stroke(colour.accent, 2.5);
    pen.circles(ends, 15).fill(colour.accent, 0.15).stroke(colour.accent, 2);
    pen.circles(ends, 2.5).fill(colour.accent);
  },
};

function finish() {
  planStep.reset();
  changed();
}

function invitation() {
  return card(hasFloors() ? `Add a plan of ${view.floor}` : "Add a floor plan", null, h("p", null,
    "A drawing, or a photo of one. With none, skip this and say which room each receiver is in."));
}

function present() {
  const [[left, high], [right, low]] = picture()?.corners ?? [[], []];
  const remove = () => save("site", { edit: "remove_plan", floor: view.floor }, "Removed the plan");
  return [
    list("plan", [row({
      title: "Floor plan",
      badge: badge("plan", "accent"),
      detail: picture() && `${(right - left).toFixed(1)} × ${metres(high - low)}`,
      after: quiet("remove", "Remove the plan", remove),
    })]),
    h("div.buttons", null,
      small("Scale", () => set(tool, { task: "scale" }), { symbol: "ruler" }),
      small("Origin", () => set(tool, { task: "origin" }), { symbol: "live" }),
      small("Replace", choose, { symbol: "upload" })),
  ];
}

function choose() {
  chooseFile(PICTURES, async (file) => {
    const bitmap = await createImageBitmap(file).catch(() => {
      throw new Error("That is not a whole PNG, JPEG, WebP or GIF. Of a PDF, take a screenshot");
    });
    const old = picture();
    const shape = ({ width, height }) => width / height;
    const isToScale = Boolean(old) && Math.abs(shape(bitmap) / shape(old.bitmap) - 1) < SAME_SHAPE;
    const scale = (old ? old.corners[1][0] - old.corners[0][0] : GUESSED_WIDTH_M) / bitmap.width;
    Object.assign(draft, { bitmap, scale, isToScale, corner: old?.corners[0] ?? [0, bitmap.height * scale] });
    set(tool, { task: isToScale ? "align" : "scale", ends: [], file });
  });
}

function carryField() {
  const label = "All that is on the plan moves with it, and so do the survey and the model";
  return !tool.file && isFurnished() ? [{ name: "carry", type: "checkbox", label, value: true }] : [];
}

function askLength() {
  if (apart(...tool.ends) * camera.scale < 10) throw new Error("The two points are too close; drag them apart");
  const { scale } = draft;
  ask({
    title: "How long is the line?",
    fields: [
      { name: "length", label: "Metres", type: "number", inputmode: "decimal", min: 0.1, max: 10_000, required: true },
      ...carryField(),
    ],
    async submit({ length, carry }, cancelling) {
      const stretch = length / apart(...tool.ends);
      if (!tool.file) {
        return save("site", { edit: "fit_plan", floor: view.floor, stretch, carry }, "Changed the scale").then(finish);
      }
      const corner = floor().plan ? draft.corner : [0, draft.bitmap.height * scale * stretch];
      const scaled = { scale: scale * stretch, corner };
      if (!floor().plan && !isFurnished()) return upload(cancelling, scaled);
      Object.assign(draft, scaled, { isToScale: true });
      set(tool, { task: "align", ends: [] });
    },
  });
}

async function upload(cancelling, { scale, corner } = draft) {
  const [widthM, onFloor] = [scale * draft.bitmap.width, view.floor];
  set(tool, { upload: cancelling });
  try {
    const response = await request("plan", { method: "POST", body: tool.file, signal: cancelling.signal });
    const { image, width } = await response.json();
    await save("site", { edit: "plan", floor: onFloor, image, corner, metres_per_pixel: widthM / width }, "Saved the plan");
  } finally {
    set(tool, { upload: null });
  }
  finish();
}

function askOrigin(origin) {
  set(tool, { ends: [origin] });
  ask({
    title: "Count from this point?",
    fields: carryField(),
    submit: ({ carry }) => save("site", { edit: "fit_plan", floor: view.floor, origin, carry }, "Moved the origin").then(finish),
  }).addEventListener("close", () => set(tool, { ends: [] }));
}
