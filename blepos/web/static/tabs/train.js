// Train: one button, the model in use beside the one before it, and the way back.

import { post } from "../api.js";
import { ask, toast } from "../dialogs.js";
import { h } from "../dom.js";
import { learningCard } from "../learning/card.js";
import { renderLabelList } from "../learning/labels.js";
import { renderQuestionCard } from "../learning/question.js";
import { drawWeakAreas, renderWeakAreaList } from "../learning/weak-areas.js";
import { renderZoneStatus, renderZoneStatusBoard } from "../learning/zone-status.js";
import { anchors, isPlaced, set, state } from "../state.js";
import { drawSurvey } from "../survey/marks.js";
import { badge, bar, card, heading, list, notice, primary, row, segments, small } from "../widgets.js";
import { count, joined, metres, percent, sentence, withoutOptions } from "../words.js";
import { liveBoard } from "./live.js";

const WELL_COVERED = 0.7;
const METHODS = [{ id: "forest", label: "Coordinates" }, { id: "zones", label: "Rooms only" }];
const STRAY_PLACES = 2; // no map can be made from so few

const chosen = { method: null };

const has = (...kinds) => state.survey.entries.some(({ kind }) => kinds.includes(kind));
const roomsOfAnchors = () => new Set(anchors().map(({ zone }) => zone).filter(Boolean)).size;
const places = () => state.survey.entries.flatMap((entry) => entry.places).length;
const inUseNow = () => state.models.find((model) => model.in_use);
const listWeakAreas = () => inUseNow()?.result?.worst_areas ?? [];

/** With both places and rooms to go by, it can make either kind of model. */
const isMixed = () => places() > STRAY_PLACES && (has("zone") || roomsOfAnchors() > 1);

/** Only its owner changes the kind of model that a site has. With null, the survey decides. */
function method() {
  if (isMixed()) return chosen.method ?? (state.model?.rooms ? "zones" : "forest");
  if (has("zone") || (has("point", "walk") && roomsOfAnchors() > 1)) return "zones";
  return has("correction", "answer") && state.model && !state.model.rooms ? "forest" : null;
}

function start() {
  const submit = () => post("train/start", { method: method() });
  const inUse = inUseNow();
  const isSurveyLost = state.model_has_survey && !inUse?.result && !has("point", "walk", "zone")
    && state.survey.files === state.survey.entries.length;
  if (!isSurveyLost) return submit();
  ask({
    title: "Train without a survey?",
    text: "The model in use was made from a survey that is not here, so the new one will be rougher. You can restore this one afterwards.",
    ok: "Train",
    submit,
  });
}

function draw(pen, now) {
  const isInMotion = drawSurvey(pen, now);
  drawWeakAreas(pen, listWeakAreas());
  return isInMotion;
}

export const train = {
  label: "Train",
  symbol: "train",
  draw,

  panel() {
    const { training, models } = state;
    const inUse = inUseNow();
    const others = models.filter((model) => model !== inUse);
    const before = !inUse?.restored && others.find(({ number }) => number === inUse?.result?.replaced);
    const other = before || others[0];
    const older = others.filter((model) => model !== other);
    const isPossible = state.survey.files > 0 || anchors().filter(isPlaced).length > 1 || roomsOfAnchors() > 1;
    return {
      cover: renderZoneStatusBoard() ?? liveBoard(),
      key: Boolean(training),
      top: isMixed() && !training && segments(METHODS, method(), (id) => set(chosen, { method: id })),
      body: [
        notice(state.training_fault && `The last training failed. ${sentence(state.training_fault)}`, "bad"),
        training && progress(training),
        renderQuestionCard(),
        renderZoneStatus(),
        state.zone_status && heading("Model"),
        state.model && !inUse && card("In use", null, h("p", null, "A model made from the room that each receiver is in.")),
        models.length > 0 && h("div.pair", { key: "pair" },
          inUse && modelCard(inUse, "In use"),
          other && modelCard(other, inUse?.restored ? "Set aside" : "Before")),
        renderWeakAreaList(listWeakAreas()),
        !training && source(isPossible),
        learningCard(),
        renderLabelList(),
        inUse?.result && [heading("What training found"), findings(inUse.result)],
        older.length > 0 && [heading("Earlier models"), list("older", older.map(modelRow))],
      ],
      // Stop is elsewhere, or the second of two taps would land on it.
      actions: primary(training ? "Training…" : inUse ? "Train again" : "Train",
        start, { symbol: "train", disabled: !isPossible || Boolean(training) }),
    };
  },
};

function progress({ stage, done, total }) {
  return card(`${stage}…`, total > 0 && `${done} of ${total}`,
    bar(done > 0 && done < total ? done / total : null, "Training"),
    h("p", null, "You can leave this page. The new model takes over when it is ready."),
    small("Stop", () => post("train/stop")));
}

function source(isPossible) {
  const { entries, files } = state.survey;
  if (files) {
    const parts = [["point", "point"], ["walk", "walk"], ["zone", "room walk"], ["correction", "correction"], ["answer", "answer"]].map(([kind, noun]) =>
      [entries.filter((entry) => entry.kind === kind).length, noun]);
    const held = [...parts, [files - entries.length, "other file"]].filter(([number]) => number > 0);
    return card(has("point", "walk", "zone") || files > entries.length ? "From your survey" : "From what you told it", null,
      h("p", null, joined(...held.map(([number, noun]) => count(number, noun)))), shortfall());
  }
  if (state.zone_status) return null; // its next step says whether a survey would help
  return card("There is no survey yet", null, h("p", null, isPossible
    ? "From where the receivers are, training makes only a rough model. A survey makes it far better."
    : "Survey the site, or give two receivers or more a room or a place, and then train."));
}

/** A small survey has a small error, which says nothing of the rest of the site. */
function shortfall() {
  const { entries, files, floors } = state.survey;
  const least = floors.filter(({ covered }) => covered != null).sort((a, b) => a.covered - b.covered)[0];
  const isOfPlaces = files === entries.length && entries.some(({ places }) => places.length);
  return isOfPlaces && least?.covered < WELL_COVERED && notice(
    `It covers ${percent(least.covered)} of ${least.name ?? "the site"}. `
    + "Tags are placed, and the error is measured, only where it reaches.");
}

/** A model's headline, and what that means. */
function score(result) {
  if (!result) return [null, "Trained elsewhere"];
  const { kind, places, mean_m, p95_m, hit_rate } = result;
  if (mean_m != null) return [metres(mean_m), `Expected error; 95% under ${metres(p95_m)}`];
  if (hit_rate != null) return [percent(hit_rate), "In the right room"];
  if (kind === "zones") return [null, "Rooms only"];
  return [null, places ? `Only ${count(places, "place")}` : "From the receivers alone"];
}

function made({ time }) {
  return new Date(time * 1000).toLocaleString([], { day: "numeric", month: "short", hour: "2-digit", minute: "2-digit" });
}

function restore(model) {
  return small("Restore", async () => {
    await post("train/restore", { number: model.number });
    toast("Restored the model");
  }, { symbol: "undo", disabled: Boolean(state.training) });
}

function modelCard(model, title) {
  const [figure, meaning] = score(model.result);
  return h("section.card", { class: model.in_use && "in-use" },
    h("small", null, h("b", null, title)),
    h("span.figure", { class: !figure && "word" }, figure ?? "No figure"),
    h("small", null, meaning),
    h("small", null, joined(made(model), model.result?.learned && "with daily life")),
    !model.in_use && restore(model));
}

function modelRow(model) {
  const [figure, meaning] = score(model.result);
  return row({ key: model.number, title: figure ?? meaning, detail: made(model), badge: badge("train", "muted"), after: restore(model) });
}

function findings({ lines }) {
  const news = lines.filter((line) => !/^(Wrote|Dropped:) /.test(line));
  return h("section.card", { key: "findings" }, news.map((line) => h("p", null, withoutOptions(line))));
}
