// Tags on the map. Each glides to its newest position, and leaves a trail.

import { findCarrier } from "../people/state.js";
import { ageOf, isHere, positions, state, tagHue, view } from "../state.js";
import { shortened } from "../words.js";
import { camera } from "./camera.js";
import { apart } from "./geometry.js";
import { LabelLayout } from "./labels.js";
import { colour, hued, pixels } from "./pen.js";

const GLIDE_MS = matchMedia("(prefers-reduced-motion: reduce)").matches ? 1 : 280;
const TRAIL_MS = 10_000;
const CRUMB_MS = 400;
const STALE_S = 15;
const FEW = 4; // with more in view, their circles would make a blot; zooming in shows them
const CROWD = 25; // and with more than this, so would their names
const CROWD_CRUMBS = 3;
const LABEL_PX = 13;
const LETTERS_AMONG_MANY = 10;

const marks = new Map();
let movedAt = 0;

export function followFrame(frame) {
  for (const tag of frame.whole ? [...marks.keys(), ...positions.keys()] : Object.keys(frame.tags)) {
    const position = positions.get(tag);
    const mark = marks.get(tag);
    if (position?.x == null) marks.delete(tag);
    else {
      const fresh = { tag, at: [position.x, position.y], radius: position.accuracy, trail: [] };
      const carriesOn = mark && !frame.whole && mark.position.floor === position.floor;
      marks.set(tag, { ...(carriesOn ? mark : fresh), position, hue: tagHue(tag) });
    }
  }
}

export const marksHere = () => [...marks.values()].filter((mark) => isHere(mark.position.floor));

/** Gives whether any is still on its way. */
export function moveTags(now) {
  const share = 1 - Math.exp(-(now - movedAt) / GLIDE_MS);
  let isMoving = false;
  movedAt = now;
  for (const mark of marks.values()) {
    const { position: { x, y, accuracy }, at, trail } = mark;
    mark.at = [at[0] + (x - at[0]) * share, at[1] + (y - at[1]) * share];
    mark.radius += (accuracy - mark.radius) * share;
    if (!(now - trail.at(-1)?.time < CRUMB_MS)) trail.push({ at: mark.at, time: now });
    while (now - trail[0].time > TRAIL_MS) trail.shift();
    isMoving ||= apart(mark.at, [x, y]) * camera.scale > 0.3;
  }
  return isMoving;
}

export function drawTags(pen, drawn = marksHere()) {
  const shown = drawn
    .map((mark) => ({ ...mark, pixel: camera.pixel(mark.at), isChosen: mark.tag === view.chosenTag }))
    .filter(({ pixel, radius }) => camera.sees(pixel, radius * camera.scale))
    .sort((a, b) => a.isChosen - b.isChosen);
  const [isCrowd, hasChosen] = [shown.length > CROWD, shown.at(-1)?.isChosen];
  for (const mark of shown) {
    mark.paint = hued(mark.hue);
    const isStale = !mark.isPast && (ageOf(mark.position) > STALE_S || state.unavailable.includes(mark.tag));
    mark.alpha = isStale || (hasChosen && !mark.isChosen) ? 0.4 : 1;
    if (hasChosen ? mark.isChosen : shown.length <= FEW) drawRadiusAndTrail(pen, mark);
    else drawTail(pen, mark);
  }
  for (const { pixel, paint, alpha, isChosen } of shown) {
    if (isCrowd && !isChosen) pen.circles([pixel], 4.5).fill(paint, alpha);
    else pen.dot(pixel, isChosen ? 9 : 7.5, paint, alpha);
  }
  drawNames(pen, shown.filter(({ isChosen }) => isChosen || !isCrowd).reverse());
}

export function drawLastSeen(pen, tag) {
  const last = state.left[tag];
  if (last?.x == null || !isHere(last.floor)) return;
  const [left, top] = camera.pixel([last.x, last.y]);
  pen.circles([[left, top]], 9).fill(colour.surface).stroke(hued(tagHue(tag)), 2.5, 1, [4, 4]);
  pen.text("Last seen here", [left, top - 20], colour.ink, { size: 13 });
}

function drawTail(pen, { trail, pixel, paint, alpha }) {
  pen.line([...pixels(trail.slice(-CROWD_CRUMBS).map(({ at }) => at)), pixel]).stroke(paint, 1, 0.6 * alpha);
}

function drawRadiusAndTrail(pen, { trail, pixel, radius, paint, alpha }) {
  pen.circles([pixel], radius * camera.scale).fill(paint, 0.07 * alpha).stroke(paint, 1, 0.4 * alpha);
  const way = [...pixels(trail.map(({ at }) => at)), pixel];
  // Drawn over itself from later and later starts, it fades with age.
  for (const start of [0, 0.3, 0.55, 0.8]) {
    pen.curve(way.slice(Math.floor(start * way.length))).stroke(paint, 1.5 + 2 * start, 0.2 * alpha);
  }
}

const brief = (tag) => shortened(tag, LETTERS_AMONG_MANY);

function drawNames(pen, shown) {
  const layout = new LabelLayout(pen);
  const names = shown.map(({ tag, isPast }) => (!isPast && findCarrier(tag)) || tag);
  shown.forEach(({ pixel, alpha }, index) => {
    const name = names[index];
    const isTelling = names.filter((other) => brief(other) === brief(name)).length === 1;
    layout.drawLabel(isTelling ? [name, brief(name)] : [name], pixel, [-18, 19], colour.ink, { size: LABEL_PX, globalAlpha: alpha });
  });
}
