// On Train: the switch for learning from daily life, and what has come of it.

import { post } from "../api.js";
import { ask, toast } from "../dialogs.js";
import { h } from "../dom.js";
import { state } from "../state.js";
import { bar, card, note, notice, small } from "../widgets.js";
import { duration, sentence, withoutOptions } from "../words.js";
import { renderLearningSwitch } from "./switch.js";

function forget() {
  ask({
    title: "Forget what it has gathered?",
    text: "The model in use stays as it is. Learning starts gathering again.",
    ok: "Forget",
    submit: () => post("learning/forget").then(() => toast("Forgotten")),
  });
}

function plan({ state: phase, next }) {
  const wait = duration(Math.max(next - state.now, 0));
  if (phase === "held") return `You restored this model, so it is left alone for ${wait}.`;
  return phase === "gathering" && `It will train in ${wait}.`;
}

function outcome({ last, replaced, findings }) {
  const ago = last && duration(Math.max(state.now - last, 0));
  return ago && findings.length > 0 && note(`${ago} ago: ${withoutOptions(findings.join(" "))}${replaced ? " That model is in use." : ""}`);
}

export function learningCard() {
  const { learning } = state;
  const isBusy = learning?.state === "training" || Boolean(state.training);
  return card("Daily life", learning && (learning.hours ? `${duration(learning.hours * 3600)} gathered` : "Gathering"),
    renderLearningSwitch(),
    learning && [
      notice(sentence(learning.cause)),
      learning.changes.map((change) => notice(change)),
      learning.state === "training" ? bar(null, "Learning") : outcome(learning),
      plan(learning) && note(plan(learning)),
      h("div.actions", null,
        small("Learn now", () => post("learning/now"), { disabled: isBusy || learning.state === "stuck" }),
        small("Forget", forget)),
    ]);
}
