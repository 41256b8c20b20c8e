// Line icons on a square of 24.

import { h } from "./dom.js";

const circle = (x, y, r) => `M${x - r} ${y}a${r} ${r} 0 1 0 ${2 * r} 0a${r} ${r} 0 1 0 ${-2 * r} 0`;

export const PATHS = {
  anchor: `${circle(12, 12, 1.2)}M8.2 8.2a5.4 5.4 0 0 0 0 7.6M15.8 8.2a5.4 5.4 0 0 1 0 7.6M5 5a10 10 0 0 0 0 14M19 5a10 10 0 0 1 0 14`,
  back: "M14.5 6l-6 6 6 6",
  check: "M5 13l4.5 4.5L19 7",
  clock: `${circle(12, 12, 8.5)}M12 7v5l3.5 2`,
  door: "M4 20h16M7 20V4h10v16M14 12v.1",
  download: "M12 4v11M7.5 10.5L12 15l4.5-4.5M4 15v5h16v-5",
  edit: "M4 20l1-4.5L16.5 4 20 7.5 8.5 19zM14 6.5l3.5 3.5",
  fit: "M4 9V4h5M15 4h5v5M20 15v5h-5M9 20H4v-5",
  floor: "M3 9l9-5 9 5-9 5zM3 15l9 5 9-5",
  history: `${circle(12, 12, 8.5)}M12 7.5V12l3 2`,
  live: `${circle(12, 12, 8.5)}${circle(12, 12, 3)}`,
  minus: "M6 12h12",
  on: "M9.5 6l6 6-6 6",
  pause: "M9 5v14M15 5v14",
  person: `${circle(12, 8, 3.6)}M5 20a7 6 0 0 1 14 0`,
  phone: "M8 3h8a1.5 1.5 0 0 1 1.5 1.5v15A1.5 1.5 0 0 1 16 21H8a1.5 1.5 0 0 1-1.5-1.5v-15A1.5 1.5 0 0 1 8 3zM11 17.5h2",
  plan: "M4 4h16v16H4zM4 13h6M14 13h6M12 4v5",
  play: "M8 5l11 7-11 7z",
  plus: "M6 12h12M12 6v12",
  point: `M12 21c-4.5-4.5-7-7.5-7-11a7 7 0 0 1 14 0c0 3.5-2.5 6.5-7 11z${circle(12, 10, 2.3)}`,
  question: `${circle(12, 12, 8.5)}M9.5 9.8a2.5 2.5 0 1 1 3.6 2.2c-.8.4-1.1.9-1.1 1.5M12 16.5v.1`,
  redo: "M16 5l4 4-4 4M20 9H10a5 5 0 0 0 0 10h4",
  remove: "M5 7h14M9.5 7V4h5v3M7 7l1 13h8l1-13",
  ruler: "M3 16L16 3l5 5L8 21zM8 11l2 2M12 7l2 2",
  setup: `M4 7h8M17 7h3M4 17h3M12 17h8${circle(14.5, 7, 2.5)}${circle(9.5, 17, 2.5)}`,
  tag: `M4 4h7.5l9 9-7.5 7.5-9-9z${circle(8.5, 8.5, 0.8)}`,
  train: "M11 5l2 6 6 2-6 2-2 6-2-6-6-2 6-2zM19 3v4M17 5h4",
  undo: "M8 5L4 9l4 4M4 9h10a5 5 0 0 1 0 10h-4",
  upload: "M12 15V4M7.5 8.5L12 4l4.5 4.5M4 15v5h16v-5",
  walk: `${circle(5.5, 18.5, 2)}${circle(18.5, 5.5, 2)}M7 17l3-7 4.5 4 3-6.5`,
  warning: "M12 4l9.5 16h-19zM12 10v4.5M12 17.3v.1",
  zone: "M4 5h9v5h7v9H4z",
};

export function icon(name) {
  return h("svg", { viewBox: "0 0 24 24", "aria-hidden": true }, h("path", { d: PATHS[name] }));
}
