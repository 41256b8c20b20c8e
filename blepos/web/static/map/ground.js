// What stays still: the plan or a grid, the zones and the walls.

import { doorsHere, hasFloors, wallsHere, zoneHue, zonesHere } from "../state.js";
import { camera } from "./camera.js";
import { bounds, closed, isInside, nearestOn } from "./geometry.js";
import { colour, hued, pixels } from "./pen.js";
import { draft } from "./plans.js";

const LEAST_GRID_PX = 20;
const LEAST_RULER_PX = 36;

export function drawPlan(pen, { bitmap, corners }) {
  const [[left, top], [right, bottom]] = pixels(corners);
  pen.context.imageSmoothingQuality = "high";
  pen.context.drawImage(bitmap, left, top, right - left, bottom - top);
}

/** `tint` is how strongly the zones are coloured. */
export function drawGround(pen, hasPlan, tint) {
  if (!hasPlan) drawGrid(pen);
  if (draft.bitmap && !draft.isToScale) return;
  const zones = zonesHere();
  for (const { polygon } of hasPlan ? [] : zones) pen.line(pixels(polygon), true).fill(colour.surface, 0.8);
  for (const { name, polygon } of zones) {
    const paint = hued(zoneHue(name));
    pen.line(pixels(polygon), true).fill(paint, tint).stroke(paint, 1.2, 0.4);
  }
  for (const { line } of wallsHere()) pen.line(pixels(line)).stroke(colour.wall, camera.scale > 40 ? 3.5 : 2);
  drawDoors(pen);
  for (const { name, polygon } of zones) {
    const [[left, low], [right, high]] = bounds(polygon);
    const size = camera.scale > 40 ? 14 : 11;
    const width = (right - left) * camera.scale;
    const label = pen.fitText(name, size, width);
    if (pen.context.measureText(label).width > width) continue;
    const middle = [(left + right) / 2, (low + high) / 2];
    const at = [middle, ...insets(polygon)].find((place) => isInside(place, polygon)) ?? middle;
    pen.text(label, camera.pixel(at), colour.muted, { size, globalAlpha: 0.75, halo: hasPlan });
  }
  drawRuler(pen);
}

/** The lines that a door can be in. */
export const partitions = () => [...wallsHere().map(({ line }) => line), ...zonesHere().map(({ polygon }) => closed(polygon))];

function drawDoors(pen) {
  const lines = partitions();
  for (const { at, width_m } of doorsHere()) {
    const along = nearestOn(lines, at)?.along ?? [1, 0];
    const posts = pixels([-0.5, 0.5].map((side) => at.map((metres, axis) => metres + side * width_m * along[axis])));
    pen.line(posts).stroke(colour.surface, 5).stroke(colour.accent, 1.5, 0.7, [2, 4]);
    pen.circles(posts, 2.5).fill(colour.wall);
  }
}

/** Other places for the name of a zone, such as an L, whose middle is outside it. */
function insets(polygon) {
  return polygon.map(([x, y], index) => {
    const [x2, y2] = polygon[(index + 2) % polygon.length];
    return [(x + x2) / 2, (y + y2) / 2];
  });
}

/** The shortest of 1, 2, 5, 10… metres that is at least this long. */
function roundLength(leastPx) {
  const power = 10 ** Math.floor(Math.log10(leastPx / camera.scale));
  return [1, 2, 5, 10].map((digit) => digit * power).find((m) => m * camera.scale >= leastPx) ?? power;
}

function drawGrid(pen) {
  const step = Math.max(roundLength(LEAST_GRID_PX), 1);
  const [[left, high], [right, low]] = [[0, 0], [camera.width, camera.height]].map((p) => camera.place(p));
  const rule = (index, ends) => pen.line(pixels(ends)).stroke(index % 5 ? colour.grid : colour.line, 1);
  for (let i = Math.ceil(left / step); i * step < right; i++) rule(i, [[i * step, low], [i * step, high]]);
  for (let i = Math.ceil(low / step); i * step < high; i++) rule(i, [[left, i * step], [right, i * step]]);
}

function drawRuler(pen) {
  const length = roundLength(LEAST_RULER_PX);
  const isWide = camera.width < innerWidth;
  if (hasFloors() && !isWide) return; // on a phone, the floors' buttons have its place
  const [right, top] = [camera.width - (isWide ? 236 : 152), camera.height - (isWide ? 26 : 36)];
  const left = right - length * camera.scale;
  pen.line([[left, top - 4], [left, top], [right, top], [right, top - 4]]).stroke(colour.muted, 1.5);
  pen.text(`${+length.toPrecision(1)} m`, [(left + right) / 2, top - 11], colour.muted, { size: 11 });
}
