// Set up: a few steps, each a tool of its own for the map and the sheet.

import { clearToast } from "../dialogs.js";
import { edits } from "../edits.js";
import { anchorsHere, drawAnchors } from "../map/anchors.js";
import { anchorStep } from "../setup/anchors.js";
import { planStep } from "../setup/plan.js";
import { hasInputs, welcome } from "../setup/receivers.js";
import { tagStep } from "../setup/tags.js";
import { wallStep } from "../setup/walls.js";
import { zoneStep } from "../setup/zones.js";
import { anchors, hasMap, onChange, openTab, set, state, view } from "../state.js";
import { button, primary, segments } from "../widgets.js";
import { board } from "./board.js";
import { liveBoard } from "./live.js";

const STEPS = [planStep, anchorStep, zoneStep, wallStep, tagStep];

const step = () => STEPS.find(({ label }) => label === view.step) ?? planStep;
const open = ({ label }) => set(view, { step: label });
let context;

// Half-made things belong to one step on one floor, and the offer to undo to one tab.
function dropDrafts() {
  const now = [view.tab, view.floor, view.step];
  if (now.every((part, index) => part === context?.[index])) return;
  if (view.tab !== context?.[0]) clearToast();
  context = now;
  for (const each of STEPS) each.reset?.();
}
onChange(dropDrafts);

/** The way on, which stands out once the step is done. */
function onward() {
  const isByRooms = !hasMap() && anchors().some(({ zone }) => zone);
  const next = STEPS.slice(STEPS.indexOf(step()) + 1).find((each) => !each.isOptional && !(isByRooms && each === zoneStep));
  const [tab, label] = state.model || state.training ? ["live", "Live"] : ["survey", "Survey"];
  const act = () => (next ? open(next) : openTab(tab));
  return step().isDone() ? primary(`Next: ${next?.label ?? label}`, act) : button("Skip", act);
}

/** With no map, the anchors are shown in their rooms. */
function roomBoard() {
  const housed = anchors().filter(({ zone }) => zone);
  const rooms = [...new Set(housed.map(({ zone }) => zone))].map((zone) =>
    ({ zone, detail: housed.filter((anchor) => anchor.zone === zone).map(({ label }) => label).join(", ") }));
  return !hasMap() && rooms.length > 0 && [anchorStep, tagStep].includes(step()) && board(rooms);
}

export const setup = {
  label: "Set up",
  symbol: "setup",

  panel() {
    dropDrafts();
    if (!hasInputs()) return welcome();
    const choices = STEPS.map((each) => ({ id: each, label: each.label, done: each.isDone() }));
    const panel = step().panel(onward());
    const cover = (step() === tagStep && liveBoard()) || roomBoard();
    const isTall = step() === tagStep && (Boolean(cover) || !hasMap());
    return { top: segments(choices, step(), open), key: step().label, cover, isTall, undoable: !panel.needsRoom && edits, ...panel };
  },

  tap: (place) => step().tap?.(place),
  grab: (place) => step().grab?.(place),
  draw: (pen) => (step().draw ? step().draw(pen) : drawAnchors(pen, anchorsHere())),
};
