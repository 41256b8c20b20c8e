// The sheet while a point, walk or room is being taken.

import { h } from "../dom.js";
import { anchorLabel, anchors, daemonTime, isDeaf, isHere, set, state, view } from "../state.js";
import { bar, button, card, notice, primary } from "../widgets.js";
import { count, joined, percent } from "../words.js";
import { end, hasMissedTurns, isOurs, missTurn, reach, sinceLastTap, waiting } from "./taps.js";

const MAX_CHIPS = 24;
const USUAL_ANSWER_S = 2;
const STOPPED_WITHIN_S = 3; // of the last tap; a walk that is finished later has had another leg

const finishing = { take: null, time: null };

const isFinishing = () => finishing.take === state.take.id;
const waypoints = (take) => new Set(take.ways.flat().map(String)).size + waiting("reach").filter(({ time }) => time > take.tapped).length;

export const takeTitle = ({ kind, zone }) => ({ point: "Hold still", zone: `Walk round ${zone}`, walk: "Walking" })[kind];

export function takePanel(take) {
  const { kind, progress, reports, silent_anchors: silent } = take;
  const chips = anchors().filter(({ key }) => reports[key] || silent.includes(key)).slice(0, MAX_CHIPS)
    .map(({ key }) => h("span.chip", { key, class: isDeaf() ? "muted" : silent.includes(key) ? "bad" : "good" },
      `${anchorLabel(key)} · ${reports[key] ?? 0}`));
  const isSlow = state.broker?.needed && !isDeaf() && (kind === "walk" ? !chips.length : progress < 0.2);
  const isEnding = waiting("end").length > 0;
  const unsent = waiting("reach").filter(({ time }) => view.link === "lost" || daemonTime() - time > USUAL_ANSWER_S).length;
  return {
    hint: isEnding ? "Ending it, once blepos is reached" : isOurs(take) && kind === "walk" ? walkHint() : takeTitle(take),
    body: [
      !isOurs(take) && notice("This is being taken in another browser."),
      take.note && notice(`The last leg was left out: ${take.note}. The walk goes on from your tap.`),
      !isDeaf() && take.tag_is_silent && notice(`${take.tag} is not being received. Is it switched on?`, "bad"),
      !isDeaf() && silent.length > 0 && notice(`Silent: ${silent.map(anchorLabel).join(", ")}. Check the power.`),
      card(joined(takeTitle(take), take.tag), kind === "walk" ? count(waypoints(take), "waypoint") : percent(progress),
        bar(progress || null, takeTitle(take)),
        unsent > 0 && h("p", null, `${count(unsent, "tap")} kept, to be sent with the time of each.`),
        h("div.chips", null, chips),
        isSlow && h("p", null, "Receivers on MQTT report seldom and late, so it takes a while before anything counts.")),
    ],
    actions: [button("Discard", () => end(false), { disabled: isEnding }), finishButton(take, isEnding)],
  };
}

function walkHint() {
  if (isFinishing()) return "Tap where you stopped";
  return hasMissedTurns() ? "Tap where you are now, to go on" : "Tap each turn as you reach it";
}

function finishButton(take, disabled) {
  if (take.kind === "point") return primary("Recording…", null, { disabled: true }); // Discard stays clear of a late tap
  if (take.kind === "zone") return primary("Finish early", () => end(true), { disabled });
  if (isFinishing()) return primary("End at my last tap", () => end(true, finishing.time), { disabled });
  const finish = () => {
    const hasWalkedOn = isOurs(take) && !hasMissedTurns() && (waypoints(take) < 2 || sinceLastTap() > STOPPED_WITHIN_S);
    if (hasWalkedOn) set(finishing, { take: take.id, time: daemonTime() });
    else end(true);
  };
  return primary("Finish the walk", finish, { symbol: "check", disabled });
}

export function tapInTake(place) {
  const { take } = state;
  if (take.kind !== "walk" || waiting("end").length) return;
  if (!isOurs(take)) throw new Error("This walk is being taken in another browser");
  if (!isHere(take.floor)) {
    missTurn();
    throw new Error(`This walk is on ${take.floor}; finish it, and begin another here`);
  }
  reach(place, isFinishing() ? finishing.time : undefined);
  if (isFinishing()) end(true, finishing.time);
}
