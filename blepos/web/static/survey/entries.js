// What has been surveyed, what is in doubt, and how the latest take ended.

import { post } from "../api.js";
import { toast } from "../dialogs.js";
import { h } from "../dom.js";
import { remembered } from "../memory.js";
import { renderPagedList } from "../paged-list.js";
import { onChange, state } from "../state.js";
import { undoable } from "../undo.js";
import { badge, card, heading, notice, quiet, row, small } from "../widgets.js";
import { duration, joined, spot } from "../words.js";
import { isOurs } from "./taps.js";

const MAX_ROWS = 30;
const WORTH_TELLING_S = 3;
const NOUNS = { point: "Point", walk: "Walk" };

const told = remembered("told", { take: null });

export const surveySteps = undoable("survey-steps", async ({ numbers, from, to }) => {
  await post("survey/move", { numbers, to: from });
  return { numbers, from: to, to: from };
});

const title = ({ kind, zone, number }) => zone ?? `${NOUNS[kind] ?? "Room"} ${number}`;

async function move(entry, from, to, verb) {
  const step = { numbers: [entry.number], from, to, news: `${verb} ${title(entry)}` };
  await post("survey/move", { numbers: step.numbers, to });
  surveySteps.add(step);
  toast(step.news, { undo: surveySteps.undo });
}

onChange(() => {
  const { outcome } = state;
  if (!isOurs(outcome) || outcome.take === told.take) return;
  told.take = outcome.take;
  navigator.vibrate?.(80); // so that nobody has to watch the bar
  const { numbers, to } = outcome;
  const [from, verb] = to === "undone" ? ["doubtful", "Discarded"] : ["undone", "Surveyed"];
  if (numbers.length) surveySteps.add({ numbers, from, to, news: `${verb} number ${numbers.join(", ")}` });
});

export function outcomeNotice() {
  const { numbers, to, why, left_out_s: leftOut } = state.outcome ?? { to: "undone" };
  if (to === "undone") return null;
  if (!numbers.length) return notice(`Nothing was saved. ${why ?? "No reading had come that could be placed."}`, "bad");
  return leftOut > WORTH_TELLING_S
    && notice(`${duration(leftOut)} of the walk were left out, as it is not known where you were.`);
}

export function doubtCards() {
  return state.survey.doubtful.slice(-MAX_ROWS).reverse().map((entry) => {
    const { kind, zone, places, why, finished } = entry;
    const isEmpty = !zone && !places.length;
    const reason = why ?? (finished ? "It was not seen to end." : "It was cut off.");
    const advice = { point: "Keep it if you stood still throughout.", walk: "It holds the legs up to your last tap." }[kind];
    return h("div.doubt", { key: entry.number }, card(`Set aside: ${title(entry)}`, joined(places[0] && spot(places[0]), entry.floor),
      h("p", null, reason, " ", isEmpty ? "Nothing of it was saved." : advice ?? "Keep it if you were in that room throughout."),
      h("div.buttons", null,
        !isEmpty && small("Keep", () => move(entry, "doubtful", "survey", "Kept"), { symbol: "check" }),
        small("Discard", () => move(entry, "doubtful", "undone", "Discarded"), { symbol: "remove" }))));
  });
}

export function entryList() {
  const entries = state.survey.entries.filter(({ kind }) => kind !== "correction" && kind !== "answer");
  const entryRow = (entry) => row({
    key: entry.number,
    title: title(entry),
    detail: joined(entry.places[0] && spot(entry.places[0]), entry.floor, !entry.finished && "cut short"),
    badge: badge(entry.zone ? "zone" : entry.kind, entry.finished ? "good" : "warn"),
    after: quiet("remove", `Remove number ${entry.number}`, () => move(entry, "survey", "undone", "Removed")),
  });
  return entries.length > 0 && [
    heading("Surveyed", entries.length),
    renderPagedList("entries", entries.toReversed(), entryRow, MAX_ROWS),
  ];
}
