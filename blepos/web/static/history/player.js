// Plays the map back: the clock, its slider, and where each tag was at that time.

import { h } from "../dom.js";
import { icon } from "../icons.js";
import { changed, set, tagHue } from "../state.js";
import { asked } from "./asking.js";
import { dayOf, formatTime, formatTimeInput, parseTimeInput, timeOfDay } from "./clock.js";

const SPEEDS = [1, 4, 15, 60, 240, 900];
const SHEET_EVERY_MS = 200;
const LONGEST_FRAME_MS = 1000; // after a longer one, as in a hidden tab, it goes on where it was
const TRAIL_S = 10;
const AHEAD_S = 20; // of playing, fetched at a time
const STALE_TIMEOUT_MS = 400; // the previous zones are shown for this long while new ones load
const ZOOM_LEVELS = [[3 * 3600, "3 h"], [3600, "1 h"], [300, "5 min"]];
const GLIDE_S = 2.5; // between points further apart than this, the tag stood and then jumped

/** With no `time`, it is at the span's end. `waits` there while more is yet to come. */
export const player = { span: null, time: null, isPlaying: false, speed: 1, waits: false, zoomS: null };

let wanted, tickedAt, shownAt = 0, shown = null, staleSinceMs = null, zoomStart = null;

export const playedTime = () => Math.min(Math.max(player.time ?? Infinity, player.span.start), player.span.last);
export const seek = (time) => set(player, { time });

/** Returns the part of the span that the slider and the timelines show. It contains the played time. */
export function getVisibleRange() {
  const [time, { span, zoomS }] = [playedTime(), player];
  if (!zoomS || zoomS >= span.end - span.start) return span;
  if (zoomStart === null || time < zoomStart || time > zoomStart + zoomS) {
    zoomStart = Math.round((time - zoomS / 2) / 60) * 60;
  }
  const start = Math.max(Math.min(zoomStart, span.end - zoomS), span.start);
  return { start, end: start + zoomS, last: Math.min(start + zoomS, span.last) };
}

/**
 * By tag: its `zone`, and its `floor` and `mark` if it has them. A tag in a gap is left out.
 * It is null if the played time has not been loaded.
 */
export function whereabouts() {
  const paths = fetched();
  if (paths) {
    const time = playedTime();
    shown = new Map(Object.entries(paths.tags)
      .map(([tag, path]) => [tag, placeAt(tag, path, time)]).filter(([, place]) => place));
    staleSinceMs = null;
  } else if (staleSinceMs === null) {
    staleSinceMs = performance.now();
    setTimeout(changed, STALE_TIMEOUT_MS + SHEET_EVERY_MS);
  } else if (performance.now() - staleSinceMs > STALE_TIMEOUT_MS) {
    shown = null;
  }
  return shown;
}

/** Gives whether it is playing. */
export function tick(now) {
  const passedS = Math.min(now - (tickedAt ?? now), LONGEST_FRAME_MS) / 1000;
  tickedAt = player.isPlaying ? now : null;
  if (!player.isPlaying) return false;
  const paths = fetched();
  if (paths) player.time = Math.min(playedTime() + passedS * player.speed, paths.end);
  player.isPlaying = player.waits || playedTime() < player.span.last;
  if (!player.isPlaying || now - shownAt > SHEET_EVERY_MS) {
    shownAt = now;
    changed();
  }
  return true;
}

export function controls(detail, ...more) {
  const { span, isPlaying, speed } = player;
  const { start, last: end } = getVisibleRange();
  const time = playedTime();
  const isOver = time >= span.last && !player.waits;
  const title = isPlaying ? "Pause" : isOver && player.time !== null ? "Play again" : "Play";
  const playOrPause = () => set(player, { isPlaying: !isPlaying, time: isOver ? span.start : time });
  const speeds = [...new Set([...SPEEDS, speed])].sort((a, b) => a - b);
  const onchange = ({ target }) => set(player, { speed: speeds[target.selectedIndex] });
  const formatEnd = (at) =>
    h("small", null, formatTime(at, dayOf(span.start) !== dayOf(span.last), { seconds: span.end - span.start < 600 }));
  const steps = Math.ceil(end - start);
  // Once it has been dragged, a slider heeds only its property, and that only within its new range.
  queueMicrotask(() => {
    const slider = document.querySelector(".slider");
    if (slider) slider.value = time >= end ? steps : Math.floor(time - start);
    const timeInput = document.querySelector(".clock input");
    if (timeInput && timeInput !== document.activeElement) timeInput.value = formatTimeInput(time);
  });
  return [
    h("div.player", { key: "player" },
      // Not a `button`, which would take a quick pause for a double tap.
      h("button.button.primary", { "aria-label": title, title, onclick: playOrPause },
        icon(isPlaying ? "pause" : "play")),
      h("span.clock", null,
        h("input", {
          type: "time", step: 1, "aria-label": "Time of day",
          onfocus: () => set(player, { isPlaying: false }),
          onblur: changed,
          oninput: ({ target }) => target.value && seek(parseTimeInput(target.value, time)),
        }),
        h("small", null, detail)),
      h("select", { "aria-label": "Speed", onchange },
        speeds.map((value) => h("option", { key: value, selected: value === speed }, `${value}×`))),
      more),
    h("input.slider", {
      key: "slider", type: "range", min: 0, max: steps, "aria-label": "Time", "aria-valuetext": timeOfDay(time),
      oninput: ({ target }) => seek(Math.min(start + target.valueAsNumber, end)),
    }),
    h("div.ends", { key: "ends" },
      formatEnd(start), renderZoomButtons(), formatEnd(end)),
  ];
}

function renderZoomButtons() {
  const levels = ZOOM_LEVELS.filter(([zoomS]) => zoomS < player.span.end - player.span.start);
  const activeZoomS = levels.find(([zoomS]) => zoomS === player.zoomS)?.[0] ?? null;
  const setZoom = (zoomS) => {
    zoomStart = null;
    set(player, { zoomS });
  };
  return levels.length > 0 && h("span.zoom-levels", { role: "group", "aria-label": "Time shown" },
    [[null, "All"], ...levels].map(([zoomS, label]) =>
      h("button", { key: label, "aria-pressed": zoomS === activeZoomS, onclick: () => setZoom(zoomS) }, label)));
}

/** The paths round the played time, if they have come. The next are fetched before they are due. */
function fetched() {
  const [time, { span, speed }] = [playedTime(), player];
  let paths = wanted && asked("paths", wanted);
  const covers = ({ start, end }, aheadS) => start <= time && (time + aheadS < end || span.end <= end);
  const isAnswered = paths && paths.start === wanted.start && paths.asked_end === wanted.end;
  const aheadS = player.isPlaying && paths ? Math.min(speed * AHEAD_S, paths.end - paths.start) / 4 : 0;
  if (!wanted || !covers(isAnswered ? paths : wanted, aheadS)) {
    const isCrowded = paths && paths.end < wanted.end && isAnswered;
    wanted = { start: time - (isCrowded ? 0.1 : TRAIL_S), end: Math.min(time + speed * AHEAD_S, span.end) };
    paths = asked("paths", wanted);
  }
  return paths && paths.start <= time && time <= paths.end ? paths : null;
}

function placeAt(tag, { stays, points }, time) {
  const stay = stays.findLast(([entered, until]) => entered <= time && time <= until + 0.05);
  if (!stay) return null;
  const index = points.findLastIndex(([at]) => at <= time);
  if (stay[2] === "away" || index < 0) return { zone: stay[2] };
  const [since, x, y, accuracy, floor] = points[index];
  if (x === null) return { zone: stay[2], floor };
  const [until, nextX, nextY, , nextFloor] = points[index + 1] ?? [];
  const glides = until - since <= GLIDE_S && nextFloor === floor && nextX !== null;
  const share = (time - since) / (until - since);
  const at = glides ? [x + (nextX - x) * share, y + (nextY - y) * share] : [x, y];
  const trail = points.slice(Math.max(index - 2 * TRAIL_S, 0), index + 1)
    .filter((point) => point[0] >= time - TRAIL_S && point[1] !== null && point[4] === floor)
    .map((point) => ({ at: point.slice(1, 3) }));
  const position = { time: since, x, y, accuracy, floor };
  return { zone: stay[2], floor, mark: { tag, at, trail, position, isPast: true, radius: accuracy, hue: tagHue(tag) } };
}
