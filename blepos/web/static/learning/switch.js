// The one switch for learning, questions and motion sensors, with what it stores.

import { h } from "../dom.js";
import { save } from "../edits.js";
import { state } from "../state.js";
import { toggle } from "../widgets.js";

function setLearning(on) {
  return save("config", { edit: "switch", table: "learning", on }, on ? "It learns from now on" : "It has stopped learning");
}

export function renderLearningSwitch() {
  return [
    toggle("Learn from daily life", state.switches.learning, setLearning),
    h("p", null, "blepos asks a few questions a day and uses your motion sensors, so you need no survey. "
      + "It keeps your answers, and a sample of 30 days of the named tags' signals and of motion. All of it stays on this machine."),
  ];
}
