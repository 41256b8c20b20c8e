// The card of the open question, which one tap answers.

import { post } from "../api.js";
import { ask, toast } from "../dialogs.js";
import { h } from "../dom.js";
import { state, until } from "../state.js";
import { small } from "../widgets.js";

const MAX_ZONE_BUTTONS = 5;
const INPUT_DELAY_MS = 700; // a tap that was aimed at what the card displaced must not answer it
const FEED_TIMEOUT_MS = 3000;

let displayed = { id: null, sinceMs: 0 };

export function renderQuestionCard() {
  const { question } = state;
  if (!question) return null;
  if (displayed.id !== question.question) displayed = { id: question.question, sinceMs: performance.now() };
  const disabled = performance.now() - displayed.sinceMs < INPUT_DELAY_MS;
  const hasOtherZones = question.can_add_zone || question.zones.length > MAX_ZONE_BUTTONS;
  return h("section.card.question", { key: `question ${question.question}`, "aria-label": "Question" },
    h("header", null, question.text),
    h("div.buttons", null,
      question.zones.slice(0, MAX_ZONE_BUTTONS).map((zone) => small(zone, () => submitAnswer(question, zone), { disabled }))),
    h("div.buttons", null,
      hasOtherZones && small("Another room", () => askForZone(question), { disabled, look: "small secondary" }),
      small("Not sure", () => submitAnswer(question, null), { disabled, look: "small secondary" })));
}

function askForZone(question) {
  const otherZones = question.zones.slice(MAX_ZONE_BUTTONS);
  const field = question.can_add_zone
    ? { label: otherZones.length ? "One of these, or a new room" : "The new room's name", suggestions: otherZones, required: true }
    : { label: "Room", type: "radio", options: otherZones.map((zone) => [zone, zone]) };
  ask({ title: question.text, fields: [{ name: "zone", ...field }], ok: "Answer", submit: ({ zone }) => submitAnswer(question, zone) });
}

/** Answers `question` with `zone`, which is null for "not sure", and offers to undo that. */
async function submitAnswer(question, zone) {
  const previousNumbers = new Set(state.labels.map(({ number }) => number));
  const findAnswer = () => state.labels.find(({ kind, number }) => kind === "answer" && !previousNumbers.has(number));
  await post("answer", { question: question.question, zone });
  await until(findAnswer, FEED_TIMEOUT_MS);
  const number = findAnswer()?.number;
  toast(zone ? `Thank you. blepos learns ${zone} from that.` : "That will not be asked again.",
    { undo: number && (() => post("labels/remove", { number })) });
}
