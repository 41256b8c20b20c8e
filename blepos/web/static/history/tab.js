// History: a day's timelines, the map played back, and where time is spent. A replay has only this.

import { addressParameters, initialAddress } from "../address.js";
import { addStyle, h } from "../dom.js";
import { icon } from "../icons.js";
import { anchorsHere, drawAnchors } from "../map/anchors.js";
import { touched } from "../map/camera.js";
import { planFault } from "../map/plans.js";
import { drawTags } from "../map/tags.js";
import { addTab } from "../slots.js";
import { changed, isHere, set, state, view } from "../state.js";
import { board } from "../tabs/board.js";
import { liveBoard } from "../tabs/live.js";
import { card, note, notice, primary } from "../widgets.js";
import { byName, joined, sentence } from "../words.js";
import { askAgain, asked, failure } from "./asking.js";
import { dateOf, dayOf, elapsed, midnight, spent } from "./clock.js";
import { drawHeat, heatKey } from "./heat.js";
import { controls, getVisibleRange, playedTime, player, tick, whereabouts } from "./player.js";
import { choose, getDisplayName, isPerson, timelines } from "./timelines.js";
import { forgetButton, turn, upkeep } from "./upkeep.js";

const REFRESH_MS = { growing: 1000, live: 10_000 };
const ADDRESS_INTERVAL_MS = 500; // Safari limits the rate of changes to the address

const chosen = { day: null, showsHeat: false };
let addressState = {}, addressTimer = null;
let refreshedAt = 0, wasWhole, heat, marks = [], shownAnchors = [];

restoreFromAddress();
addressParameters.set("history", () => addressState);
addStyle("static/history/history.css");
addTab("history", {
  label: "History",
  symbol: "clock",
  order: 10,
  isShown: () => true,

  panel() {
    shownAnchors = anchorsHere();
    const contents = latestContents();
    const { extent, tags } = contents ?? {};
    const day = !state.replay && extent && (chosen.day ?? dayOf(extent[1]));
    if (day && player.time !== null) chosen.day = day; // a chosen time stays on its day after midnight
    if (!state.replay) scheduleAddressUpdate();
    player.span = extent && spanOf(extent, day);
    heat = null;
    const faults = [failure(), state.replay?.fault, planFault(), missingPlans()].map((text) => notice(sentence(text)));
    const rest = state.editable && upkeep();
    if (!extent) {
      const actions = canSwitchOn() && primary("Keep a history", () => turn(true));
      return { cover: liveBoard(), body: [faults, contents !== undefined && noHistory(), rest], actions };
    }
    if (!player.span) {
      return { body: [faults, day && dayPicker(day, extent), note("Nothing is known of this time."), rest] };
    }
    if (state.replay) startReplay(contents.is_whole);
    const range = getVisibleRange();
    const subject = `${day} ${state.replay && contents.is_whole} ${range.start} ${player.zoomS}`;
    const places = whereabouts();
    const tag = tags.includes(view.chosenTag) ? view.chosenTag : null;
    if (chosen.showsHeat) heat = asked("heat", { ...range, tags: tag ? [tag] : [] }, `${subject} ${tag}`);
    const { start, end } = player.span;
    const length = `${elapsed(playedTime() - start)} of ${elapsed(end - start)}${player.waits ? "…" : ""}`;
    return {
      cover: roomCards(places ?? []),
      top: controls(state.replay ? length : dateOf(start), heatSwitch()),
      body: [
        faults,
        heat && heatKey(heat),
        day ? dayPicker(day, extent) : note(joined(state.replay.name, dateOf(start))),
        timelines(tags, places, subject, (name) => state.editable && forgetButton(name)),
        rest,
      ],
    };
  },

  tap(place) {
    const mark = touched(marks, place, ({ at }) => at);
    choose(mark?.tag ?? view.chosenTag);
  },

  draw(pen, now) {
    const isPlaying = Boolean(player.span) && tick(now);
    if (heat) drawHeat(pen, heat);
    drawAnchors(pen, shownAnchors);
    marks = [...(player.span && whereabouts()?.values() || [])]
      .filter(({ mark, floor }) => mark && isHere(floor)).map(({ mark }) => mark);
    drawTags(pen, marks);
    return isPlaying;
  },
});

export const playedMarks = () => marks;

/** The part of the day, or of the recording, that the history reaches over. */
function spanOf([first, last], day) {
  const [start, end] = day ? [Math.max(midnight(day), first), Math.min(midnight(day, 1), last)] : [first, last];
  const endsAtMidnight = day && end === midnight(day, 1); // that instant belongs to the next day
  return end - start >= 0.1 ? { start, end, last: endsAtMidnight ? Math.max(end - 1, start) : end } : null;
}

function restoreFromAddress() {
  const { tab, day, time, zoom } = initialAddress;
  if (tab !== "history") return;
  if (/^\d{4}-\d\d-\d\d$/.test(day)) chosen.day = day;
  if (Math.abs(time) < 1e11) player.time = Number(time);
  player.zoomS = Number(zoom) >= 60 ? Number(zoom) : null;
  addressState = getAddressState();
}

function getAddressState() {
  const time = player.time === null ? null : Math.round(player.time * 10) / 10;
  return Object.fromEntries(Object.entries({ day: chosen.day, time, zoom: player.zoomS }).filter(([, value]) => value !== null));
}

function scheduleAddressUpdate() {
  if (JSON.stringify(getAddressState()) === JSON.stringify(addressState)) return;
  addressTimer ??= setTimeout(() => {
    [addressState, addressTimer] = [getAddressState(), null];
    changed();
  }, ADDRESS_INTERVAL_MS);
}

/** The tags and the times that the history has, which are looked at again while it may grow. */
function latestContents() {
  const isWhole = state.replay?.is_whole;
  const everyMs = state.replay || !player.span ? REFRESH_MS.growing : REFRESH_MS.live;
  if (isWhole !== wasWhole) askAgain();
  wasWhole = isWhole;
  if (!isWhole && performance.now() - refreshedAt >= everyMs) {
    refreshedAt = performance.now();
    setTimeout(changed, everyMs);
  }
  return asked("contents", { start: 0, end: 1 + refreshedAt });
}

/** It plays from when the page opens. */
function startReplay(isWhole) {
  const { speed } = state.replay;
  player.waits = !isWhole;
  if (player.time === null && speed) Object.assign(player, { time: player.span.start, speed, isPlaying: true });
}

function dayPicker(day, [first, last]) {
  const open = (other) => {
    const isPast = other < dayOf(last);
    Object.assign(player, { time: isPast ? Math.max(midnight(other), first) : null, isPlaying: false });
    set(chosen, { day: isPast ? other : null });
  };
  const step = (symbol, title, days, disabled) =>
    h("button.button.quiet",
      { "aria-label": title, title, disabled, onclick: () => open(dayOf(midnight(day, days))) }, icon(symbol));
  return h("div.day", { key: "day" },
    step("back", "The day before", -1, day <= dayOf(first)),
    h("input", {
      key: day, type: "date", "aria-label": "Day", value: day, min: dayOf(first), max: dayOf(last),
      onchange: ({ target }) => target.value && target.validity.valid && open(target.value),
    }),
    step("on", "The day after", 1, day >= dayOf(last)));
}

function heatSwitch() {
  const onclick = () => set(chosen, { showsHeat: !chosen.showsHeat });
  return h("button.button.small", { "aria-pressed": chosen.showsHeat, onclick }, "Heat map");
}

const canSwitchOn = () => state.editable && !state.switches.history;

function noHistory() {
  if (state.replay) return note("Reading the recording…");
  const failure = state.failed_components.find(({ component }) => component === "history");
  if (failure) return card("The history is not being written", null, h("p", null, failure.cause));
  let text = "Where the named tags go will show here. It is written in batches, so give it half a minute.";
  if (!state.switches.history) text = "blepos can keep where each named tag has been, and play it back here.";
  else if (!state.listed.length) text = "Only tags that have a name are kept. Name one under Set up.";
  return card(state.switches.history ? "Nothing yet" : "No history is kept", null, h("p", null, text));
}

function missingPlans() {
  return state.missing_plans?.length > 0 && `The picture ${state.missing_plans.join(", ")} was not found, so `
    + "the map is drawn without it. To see it, give replay --site with the site.toml beside it";
}

/** For a model of zones alone. */
function roomCards(places) {
  const listNames = (zone) => [...places].filter(([, place]) => place.zone === zone).map(([name]) => name).sort(byName);
  return state.model?.rooms && board(state.model.rooms.map(([zone, floor]) => ({
    zone,
    detail: heat ? spent(new Map(Object.entries(heat.zones)).get(zone) ?? 0) : floor,
    people: listNames(zone).filter(isPerson).map(getDisplayName),
    tags: listNames(zone).filter((name) => !isPerson(name)),
  })));
}
