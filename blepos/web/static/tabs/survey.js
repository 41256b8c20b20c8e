// Survey: points, walks or rooms, with the chosen tag in hand.

import { ask } from "../dialogs.js";
import { h } from "../dom.js";
import { renderLabelList } from "../learning/labels.js";
import { camera, rounded, touched } from "../map/camera.js";
import { remembered } from "../memory.js";
import { hasMap, isHere, openTab, set, state, view } from "../state.js";
import { doubtCards, entryList, outcomeNotice, surveySteps } from "../survey/entries.js";
import { coverage, drawSurvey } from "../survey/marks.js";
import { roomBoard, rooms } from "../survey/rooms.js";
import { takePanel, takeTitle, tapInTake } from "../survey/take.js";
import { begin } from "../survey/taps.js";
import { bar, button, card, choice, notice, primary, segments } from "../widgets.js";
import { count, joined, percent, sentence, shortened } from "../words.js";

const KINDS = { point: "Points", walk: "Walk", zone: "Rooms" };
const SECONDS = { point: [2, 5, 10, 20], zone: [15, 30, 60, 120] };
const MEASURABLE_PLACES = 12;
const COOLING_MS = 1000; // after a take, a tap that was meant for its buttons must not hit the next ones

let takingAt = -Infinity;

const chosen = remembered("survey", { kind: null, tag: null, point: 5, zone: 60 }, localStorage);

function kind() {
  const latest = state.survey.entries.findLast((entry) => entry.kind in KINDS);
  return state.take?.kind ?? chosen.kind ?? latest?.kind ?? (hasMap() && !state.model?.rooms ? "point" : "zone");
}

function tags() {
  const heard = state.heard.filter(({ listed }) => !listed).map(({ tag }) => tag).sort();
  return [...new Set([...state.listed.map(({ name }) => name), ...heard])];
}

/** Only the user knows which of several is in their hand. */
function tag() {
  if (chosen.tag) return tags().includes(chosen.tag) ? chosen.tag : null;
  const likely = state.listed.length ? state.listed.map(({ name }) => name) : tags();
  return likely.length === 1 ? likely[0] : null;
}

export const survey = {
  label: "Survey",
  symbol: "point",

  panel() {
    const { take } = state;
    const choices = Object.entries(KINDS).map(([id, label]) => ({ id, label, disabled: take && id !== take.kind }));
    const common = {
      top: segments(choices, kind(), (id) => set(chosen, { kind: id })),
      cover: kind() === "zone" && roomBoard(beginZone),
    };
    if (take) {
      takingAt = performance.now();
      return { ...common, key: "take", ...takePanel(take) };
    }
    const isCooling = performance.now() - takingAt < COOLING_MS;
    const summary = kind() === "zone" ? roomSummary() : placeSummary();
    const hint = kind() === "walk" ? "Tap where your walk starts" : "Tap where you stand";
    return {
      ...common,
      hint: tag() ? `${hint}, with ${shortened(tag(), 14)}` : "Choose the tag in your hand",
      body: [
        notice(sentence(state.survey.fault), "bad"),
        outcomeNotice(),
        doubtCards(),
        tag() ? [summary, settings()] : [settings(), summary],
        renderLabelList(),
        entryList(),
      ],
      actions: [
        button(null, surveySteps.undo, { symbol: "undo", title: "Undo", disabled: isCooling || !surveySteps.canUndo() }),
        button(null, surveySteps.redo, { symbol: "redo", title: "Redo", disabled: isCooling || !surveySteps.canRedo() }),
        mainAction(isCooling),
      ],
    };
  },

  tap(place) {
    if (state.take) return tapInTake(rounded(place));
    const { next } = coverage();
    return beginAt(rounded(touched(next ? [next] : [], place, undefined, 14) ?? place));
  },

  draw: drawSurvey,
};

export function openZoneSurvey() {
  chosen.kind = state.model?.rooms ? "zone" : "point";
  openTab("survey");
}

export function showTake() {
  view.floor = state.take?.floor ?? view.floor;
  openTab("survey");
}

/** For wherever the survey is out of sight. */
export function surveyBanner() {
  const { take, survey: { doubtful } } = state;
  if (view.tab === "survey" && (!take || take.kind === "zone" || isHere(take.floor))) return null;
  if (take) return { look: "accent", symbol: "point", text: joined("Surveying", takeTitle(take), take.floor), act: showTake };
  return doubtful.length > 0 && { look: "warn", text: `Survey: ${doubtful.length} set aside; keep or discard?`, act: showTake };
}

function beginTake(order) {
  if (!tag()) throw new Error("Choose the tag in your hand first");
  Object.assign(chosen, { kind: kind(), tag: tag() });
  return begin({ tag: tag(), floor: view.floor, seconds: chosen[kind()], ...order });
}

const beginAt = ([x, y]) => beginTake({ at: { x, y }, walk: kind() === "walk" });
const beginZone = (zone, floor) => beginTake({ zone, floor: floor ?? view.floor });

function mainAction(disabled) {
  if (kind() === "zone") {
    return primary("New room", () => ask({
      title: "Which room are you in?",
      text: "Walk round all of it with the tag, until the bar is full.",
      fields: [{ name: "zone", label: "Name", placeholder: "kitchen", required: true }],
      ok: "Start",
      submit: ({ zone }) => beginZone(zone),
    }), { symbol: "plus", disabled });
  }
  const { next } = coverage();
  if (next && !camera.sees(camera.pixel(next))) return primary("Show the next spot", () => camera.lookAt(next));
  return primary("I am at the ring", () => beginAt(next), { disabled: disabled || !next, symbol: "live" });
}

function placeSummary() {
  const { covered } = coverage();
  const entries = state.survey.entries.filter(({ places }) => places.length && isHere(places[0][2]));
  const [points, walks] = ["point", "walk"].map((name) => entries.filter((entry) => entry.kind === name).length);
  let advice = "A point at the ring would help most.";
  if (kind() === "walk") advice = "Walk straight and evenly, and tap each turn as you reach it, and where you stop.";
  else if (covered === 1 && (walks || points >= MEASURABLE_PLACES)) advice = "All of it is covered. Time to train.";
  else if (covered == null) advice = "Draw rooms or place receivers to be shown where to go.";
  return card(
    joined((points > 0 || !walks) && count(points, "point"), walks > 0 && count(walks, "walk")),
    covered != null && `${percent(covered)} covered`,
    covered != null && bar(covered, "Coverage"),
    h("p", null, advice),
  );
}

function roomSummary() {
  const done = rooms().filter(({ takes, cut }) => takes + cut).length;
  const isAlone = done === 1 && !state.site.anchors.some(({ anchor }) => anchor.zone);
  return card(`${count(done, "room")} surveyed`, isAlone && "two are needed", h("p", null,
    "Walk round each with the tag. This needs no plan, and gives rooms with no coordinates."));
}

function settings() {
  const options = [...(tag() ? [] : [[null, tags().length ? "Choose…" : "None is in range"]]), ...tags().map((t) => [t, t])];
  const lengths = SECONDS[kind()]?.map((seconds) => [seconds, `${seconds} s`]);
  return h("div.fields", { key: "settings" },
    choice("Tag in your hand", options, tag(), (name) => set(chosen, { tag: name })),
    lengths && choice("For at least", lengths, chosen[kind()], (seconds) => set(chosen, { [kind()]: seconds })));
}
