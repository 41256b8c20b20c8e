// Placement of labels on the map, so that none overlaps another.

const LINE_HEIGHT_PX = 15;

export class LabelLayout {
  #pen;
  #boxes = [];

  constructor(pen) {
    this.#pen = pen;
  }

  /**
   * Draws the first of `texts` that fits at one of the vertical `offsetsPx` from `pixel`, or nothing if none does.
   * `options` are those of `Pen.text`.
   */
  drawLabel(texts, pixel, offsetsPx, fillStyle, options) {
    for (const text of texts) {
      const { left, half } = this.#pen.span(text, pixel, options.size);
      const overlaps = (top) =>
        this.#boxes.some((box) => Math.abs(box.top - top) < LINE_HEIGHT_PX && Math.abs(box.left - left) < box.half + half);
      const top = offsetsPx.map((offset) => pixel[1] + offset).find((candidate) => !overlaps(candidate));
      if (top === undefined) continue;
      this.#boxes.push({ left, top, half });
      this.#pen.text(text, [left, top], fillStyle, options);
      return;
    }
  }
}
