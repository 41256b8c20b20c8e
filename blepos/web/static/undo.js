// Undo and Redo, of what was done in this browser and nothing else.

import { toast } from "./dialogs.js";
import { remembered } from "./memory.js";
import { set } from "./state.js";

const MAX_STEPS = 100;

/** A step has `news` to tell. `revert(step)` takes it back, and gives the step which that was.
 * `isAvailable(step)` says whether the service can still revert it. */
export function undoable(name, revert, isAvailable = () => true) {
  const stacks = remembered(name, { done: [], undone: [] });
  async function turn(from, to, word) {
    const step = stacks[from].at(-1);
    if (!step) return;
    const rest = stacks[from].slice(0, -1);
    const reverse = await revert(step).catch((error) => {
      // The older steps go too, so that a second press cannot revert one that the user did not choose.
      if (error.status === 400 && error.code !== "SurveyActiveError") set(stacks, { [from]: [] });
      throw error;
    });
    set(stacks, { [from]: rest, [to]: [...stacks[to], { ...reverse, news: step.news }] });
    toast(`${word}: ${step.news}`);
  }
  return {
    add: (step) => set(stacks, { done: [...stacks.done, step].slice(-MAX_STEPS), undone: [] }),
    undo: () => turn("done", "undone", "Undone"),
    redo: () => turn("undone", "done", "Redone"),
    canUndo: () => stacks.done.slice(-1).some(isAvailable),
    canRedo: () => stacks.undone.slice(-1).some(isAvailable),
  };
}
