// How well each zone is known, which zones are confused, and the next step that would help most.

import { post } from "../api.js";
import { h } from "../dom.js";
import { state, zoneHue } from "../state.js";
import { board } from "../tabs/board.js";
import { openZoneSurvey } from "../tabs/survey.js";
import { badge, bar, card, heading, huedBadge, list, note, row, small } from "../widgets.js";
import { percent } from "../words.js";

const STATE_LABELS = { known: ["Known", "good"], uncertain: ["Uncertain", "warn"], unseen: ["Not visited", "muted"] };
const SOURCE_LABELS = { receiver: "its receiver", survey: "a survey", correction: "corrections", answer: "answers", motion: "motion" };
const MIN_UNNAMED_FRACTION = 0.05;

const formatList = (items) => new Intl.ListFormat("en-GB").format(items);

export function renderZoneStatus() {
  if (!state.zone_status) return state.learning && note("How well each room is known shows here once your tags have been received for a while.");
  const { zones, confusions, sensors, unnamed_fraction: unnamedFraction, next_step: nextStep } = state.zone_status;
  const knownCount = zones.filter((zone) => zone.state === "known").length;
  const isSettled = nextStep.action !== "wait"; // estimates from a few minutes of data would mislead
  return [
    !(nextStep.action === "answer" && state.question) && renderNextStep(nextStep),
    heading("Rooms", `${knownCount} of ${zones.length} known`),
    list("zone status", zones.map(renderZoneRow)),
    isSettled && unnamedFraction >= MIN_UNNAMED_FRACTION && note(`About ${percent(unnamedFraction)} of the time is spent in rooms that have no name yet.`),
    isSettled && confusions.length > 0 && [heading("Often confused", "of the time in either"), list("confusions", confusions.map(renderConfusionRow))],
    sensors.length > 0 && [heading("Motion sensors", "how far each is trusted"), list("sensors", renderSensorRows(sensors))],
  ];
}

/** Returns the zones as cards, for a model with no coordinates, or null if there is no status. */
export function renderZoneStatusBoard() {
  const toCard = ({ zone, state: zoneState, confidence }) =>
    ({ zone, detail: STATE_LABELS[zoneState][0], more: confidence != null && bar(confidence, zone) });
  return state.model?.rooms && state.zone_status ? board(state.zone_status.zones.map(toCard)) : null;
}

function renderNextStep({ action, zone, text }) {
  return h("div.next-step", { key: "next step" }, card(action === "none" ? "Nothing to do" : "Next step", null,
    h("p", null, text),
    action === "answer" && small("Ask me now", () => post("question/next"), { symbol: "question" }),
    action === "walk" && small("Go to the survey", openZoneSurvey, { symbol: "walk", title: zone && `Survey ${zone}` })));
}

function renderZoneRow({ zone, state: zoneState, confidence, sources }) {
  const [label, look] = STATE_LABELS[zoneState];
  return row({
    title: zone,
    detail: sources.length ? `From ${formatList(sources.map((source) => SOURCE_LABELS[source]))}` : "Nothing names it yet",
    badge: huedBadge("zone", zoneHue(zone)),
    end: [h("b", { class: look }, label), confidence != null && h("small", null, `about ${percent(confidence)} right`)],
  });
}

function renderConfusionRow({ zones, fraction }) {
  return row({ title: formatList(zones), badge: badge("warning", "warn"), end: percent(fraction) });
}

/** Returns one row for each sensor, with its highest trust over the tags. */
function renderSensorRows(sensors) {
  return [...Map.groupBy(sensors, ({ sensor }) => sensor)].map(([sensor, entries]) => row({
    title: sensor,
    detail: entries[0].zone,
    badge: badge("walk", "muted"),
    end: percent(Math.max(...entries.map(({ trust }) => trust))),
  }));
}
