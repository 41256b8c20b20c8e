// Drawing on a canvas, in the theme's colours.

import { PATHS } from "../icons.js";
import { shortened } from "../words.js";
import { camera } from "./camera.js";

const NAMES = ["ground", "surface", "grid", "line", "wall", "ink", "muted", "accent", "good", "warn", "bad"];
const MAX_TEXT_FRACTION = 0.9; // of the map's width
const MIN_TEXT_LENGTH = 8;

export const colour = {};
let lightness, family;

export function readTheme() {
  const style = getComputedStyle(document.body);
  for (const name of NAMES) colour[name] = style.getPropertyValue(`--${name}`);
  lightness = style.getPropertyValue("--hue-lightness");
  family = style.fontFamily;
}

export const hued = (hue) => `hsl(${hue} 70% ${lightness})`;

export class Pen {
  constructor(canvas) {
    this.context = canvas.getContext("2d");
  }

  clear() {
    const { context } = this;
    const ratio = Math.min(devicePixelRatio, 2); // a third pixel costs more than it shows
    const [width, height] = [camera.width, camera.height].map((side) => Math.round(side * ratio));
    if (context.canvas.width !== width || context.canvas.height !== height) {
      Object.assign(context.canvas, { width, height });
    }
    context.setTransform(ratio, 0, 0, ratio, 0, 0);
    context.clearRect(0, 0, camera.width, camera.height);
    Object.assign(context, { lineCap: "round", lineJoin: "round", textAlign: "center", textBaseline: "middle" });
    return this;
  }

  /** Each of these four begins a shape, in pixels, for `fill` and `stroke` to paint. */
  line(pixels, closed = false) {
    this.context.beginPath();
    for (const [left, top] of pixels) this.context.lineTo(left, top);
    if (closed) this.context.closePath();
    return this;
  }

  curve(pixels) {
    this.context.beginPath();
    pixels.forEach(([left, top], index) => {
      const [nextLeft, nextTop] = pixels[index + 1] ?? [left, top];
      this.context.quadraticCurveTo(left, top, (left + nextLeft) / 2, (top + nextTop) / 2);
    });
    return this;
  }

  circles(pixels, radius) {
    this.context.beginPath();
    for (const [left, top] of pixels) {
      this.context.moveTo(left + radius, top);
      this.context.arc(left, top, radius, 0, 2 * Math.PI);
    }
    return this;
  }

  arc([left, top], radius, share) {
    this.context.beginPath();
    this.context.arc(left, top, radius, -Math.PI / 2, (2 * share - 0.5) * Math.PI);
    return this;
  }

  fill(fillStyle, globalAlpha = 1) {
    Object.assign(this.context, { fillStyle, globalAlpha }).fill();
    return this;
  }

  stroke(strokeStyle, lineWidth, globalAlpha = 1, dashes = []) {
    this.context.setLineDash(dashes);
    Object.assign(this.context, { strokeStyle, lineWidth, globalAlpha }).stroke();
    return this;
  }

  /** A dot with a rim, that shows on any background. */
  dot(pixel, radius, fill, alpha = 1) {
    return this.circles([pixel], radius).fill(fill, alpha).stroke(colour.surface, 2, alpha);
  }

  tile([left, top], symbol, fill, side = 22) {
    const { context } = this;
    context.beginPath();
    context.roundRect(left - side / 2, top - side / 2, side, side, side / 3.4);
    this.fill(fill).stroke(colour.surface, 2);
    context.save();
    context.translate(left - side / 3, top - side / 3);
    context.scale(side / 36, side / 36);
    context.lineWidth = 2.4;
    context.stroke(new Path2D(PATHS[symbol]));
    context.restore();
  }

  /** Returns `text`, shortened only if it is wider than `maxWidth` pixels at font `size`. */
  fitText(text, size, maxWidth = MAX_TEXT_FRACTION * camera.width) {
    this.context.font = `600 ${size}px ${family}`;
    let fitted = text;
    for (let length = 2 * Math.floor([...text].length / 2); length >= MIN_TEXT_LENGTH; length -= 2) {
      if (this.context.measureText(fitted).width <= maxWidth) break;
      fitted = shortened(text, length);
    }
    return fitted;
  }

  /** The middle and the half width of a text, which is moved in from the map's edge. */
  span(words, [left, top], size) {
    const fitted = this.fitText(words, size);
    const half = this.context.measureText(fitted).width / 2 + 3;
    return { left: camera.sees([left, top]) ? Math.min(Math.max(left, half), camera.width - half) : left, half };
  }

  text(words, at, fillStyle, { size = 12, globalAlpha = 1, halo = true } = {}) {
    const { context } = this;
    const [shown, { left }, top] = [this.fitText(words, size), this.span(words, at, size), at[1]];
    context.setLineDash([]);
    Object.assign(context, { fillStyle, lineWidth: 4 });
    Object.assign(context, { strokeStyle: colour.surface, globalAlpha: 0.9 * globalAlpha });
    if (halo) context.strokeText(shown, left, top);
    context.globalAlpha = globalAlpha;
    context.fillText(shown, left, top);
  }
}

export const pixels = (places) => places.map((place) => camera.pixel(place));
