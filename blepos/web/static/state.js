// What the daemon has said, what the user has chosen, and what follows from the two.

import { dbm, duration, joined, percent } from "./words.js";

const UNTOLD = {
  site: { name: "", floors: [{ name: null, z: 0, plan: null }], anchors: [], zones: [], walls: [], doors: [] },
  survey: { entries: [], doubtful: [], files: 0, floors: [], reach_m: 2 },
  anchors: {},
  batteries: {},
  failed_components: [],
  heard: [],
  labels: [],
  left: {},
  listed: [],
  models: [],
  people: {},
  ports: [],
  unavailable: [],
};
const CLOCK_SAMPLES = 60; // half a minute's
const FIRST_HUE = 222;
const GOLDEN_ANGLE = 137.508; // steps of it never meet, and each lands in one of the widest gaps

export const state = { ...UNTOLD };
export const positions = new Map();
export const view = { tab: "live", step: null, floor: null, chosenTag: null, link: "connecting", sheet: "middle" };

const changes = new EventTarget();
export const onChange = (listener, options) => changes.addEventListener("change", listener, options);
export const changed = () => changes.dispatchEvent(new Event("change"));

/** Sets some of an object's fields, and redraws. */
export function set(object, fields) {
  Object.assign(object, fields);
  changed();
}

/** Waits for a condition of the state, but not for ever. */
export function until(isMet, patienceMs) {
  return new Promise((resolve) => {
    const signal = AbortSignal.timeout(patienceMs);
    signal.onabort = resolve;
    changes.addEventListener("change", () => isMet() && resolve(), { signal });
    if (isMet()) resolve();
  });
}

// How far the daemon's clock is ahead of ours. The frame that was held up least says it best.
let leadsS = [];
export const daemonTime = () => Date.now() / 1000 + Math.max(...leadsS);

/** With no map of weak areas, training has more to say than to show. */
export const openTab = (tab) => set(view, { tab, sheet: tab === "train" && (!state.model || state.model.rooms) ? "high" : "middle" });

export function takeFrame(frame) {
  if (frame.whole) {
    positions.clear();
    for (const key of Object.keys(state)) state[key] = UNTOLD[key];
  }
  Object.assign(state, frame.state);
  if (frame.state.now) leadsS = [...leadsS, frame.state.now - Date.now() / 1000].slice(-CLOCK_SAMPLES);
  for (const [tag, position] of Object.entries(frame.tags)) {
    if (position) positions.set(tag, position);
    else positions.delete(tag);
  }
  view.floor = floor().name;
}

export const floor = () => state.site.floors.find(({ name }) => name === view.floor) ?? state.site.floors[0];
export const hasFloors = () => state.site.floors[0].name !== null;
export const hasZones = () => state.site.zones.length > 0 || Boolean(state.model?.rooms);
export const isHere = (name) => !hasFloors() || name === view.floor;
export const zonesHere = () => state.site.zones.filter((zone) => isHere(zone.floor));
const indexedHere = (things) => things.map((thing, index) => ({ ...thing, index })).filter((thing) => isHere(thing.floor));
export const wallsHere = () => indexedHere(state.site.walls);
export const doorsHere = () => indexedHere(state.site.doors);
export const ageOf = (position) => state.now - position.time;
export const isPlaced = (anchor) => anchor.x != null;

export const isBrokerDown = () => Boolean(state.broker?.needed && !state.broker.connected);

/** Whether every way in is cut, so that nothing is known of the anchors. */
function isCutOff() {
  const ways = [...state.ports.map(({ connected }) => connected), ...(state.broker?.needed ? [state.broker.connected] : [])];
  return ways.length > 0 && !ways.includes(true);
}

export function isDeaf() {
  const healths = Object.values(state.anchors);
  return isCutOff() || (healths.length > 0 && !healths.some(({ alive }) => alive));
}

export function hasMap() {
  const { floors, zones, anchors } = state.site;
  return floors.some(({ plan }) => plan) || zones.length > 0 || anchors.some((a) => isPlaced(a.anchor));
}

/** Those of the site, and those that are heard. */
export function anchors() {
  const known = new Map(Object.entries(state.anchors)
    .filter(([key, health]) => (health.alive || state.model?.anchors.includes(key)) && !state.site.retired?.includes(key))
    .map(([key, health]) => [key, { key, id: health.id, health }]));
  for (const { key, id, anchor } of state.site.anchors) {
    known.set(key, { ...anchor, key, id, health: state.anchors[key], saved: true });
  }
  return [...known.values()]
    .map((anchor) => ({ ...anchor, label: anchor.name ?? anchor.id, isInModel: state.model?.anchors.includes(anchor.key), ...verdict(anchor.health) }))
    .sort((a, b) => (a.id < b.id ? -1 : 1));
}

export function anchorLabel(key) {
  const entry = state.site.anchors.find((anchor) => anchor.key === key);
  return entry?.anchor.name ?? shortId(entry?.id ?? state.anchors[key]?.id ?? key);
}

/** The rig's EUIs differ only at the end. */
export const shortId = (id) => (/^[0-9A-F]{12,16}$/i.test(id) ? `…${id.slice(-4)}` : id);

function verdict(health) {
  if (!health) return { look: "muted", word: state.mode === "replay" ? "" : "Waiting", detail: "" };
  if (isCutOff()) return { look: "muted", word: "Unknown", detail: "blepos cannot reach it" };
  if (!health.alive) {
    const since = health.last_heard && `Last report ${duration(Math.abs(state.now - health.last_heard))} ago`;
    return { look: "bad", word: "Silent", detail: `${since || "No report yet"}: check its power` };
  }
  if (health.drifted) {
    const drift = dbm(Math.round(health.drift_db)).slice(0, -1);
    return { look: "warn", word: "Drifted", detail: `${drift} from the survey: was it moved?` };
  }
  const detail = joined(
    `${health.reports_per_s} reports/s`,
    health.loss != null && `${percent(health.loss)} lost`,
    health.clock_offset_ms != null && `clock ${health.clock_offset_ms} ms`,
  );
  return health.loss > 0.3 ? { look: "warn", word: "Lossy", detail } : { look: "good", word: "Good", detail };
}

const hue = (index) => (FIRST_HUE + index * GOLDEN_ANGLE) % 360;

/** One that is not listed gets its hue from its name. */
export function tagHue(tag) {
  const index = state.listed.findIndex(({ name }) => name === tag);
  return hue(index < 0 ? [...tag].reduce((sum, letter) => (sum * 31 + letter.codePointAt(0)) % 9973, 0) : index);
}

const zonesAskedFor = new Set(); // a history also has those that are gone

export function zoneHue(zone) {
  const modelled = (state.model?.rooms ?? []).map(([name]) => name);
  const housing = state.site.anchors.map(({ anchor }) => anchor.zone).filter(Boolean);
  const surveyed = state.survey.entries.map((entry) => entry.zone).filter(Boolean);
  const drawn = state.site.zones.map(({ name }) => name);
  return hue([...new Set([...drawn, ...housing, ...modelled, ...surveyed, ...zonesAskedFor.add(zone)])].indexOf(zone));
}
