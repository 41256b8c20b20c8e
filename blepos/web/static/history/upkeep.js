// The switch, and forgetting a tag.

import { post } from "../api.js";
import { ask, toast } from "../dialogs.js";
import { h } from "../dom.js";
import { save } from "../edits.js";
import { backupRows } from "../setup/backup.js";
import { set, state, view } from "../state.js";
import { heading, note, small, toggle } from "../widgets.js";
import { count } from "../words.js";
import { askAgain } from "./asking.js";
import { getDisplayName, isPerson } from "./timelines.js";

export const turn = (on) => save("config", { edit: "switch", table: "history", on },
  on ? "A history is kept from now on" : "No more is added to the history");

export function upkeep() {
  return [
    heading("Keeping"),
    toggle("Keep a history of the named tags", state.switches.history, turn),
    note(state.switches.history
      ? `It stays on this machine, and forgets after ${count(state.keep_days, "day")}.`
      : `While this is off, nothing is added. What was kept expires after ${count(state.keep_days, "day")}.`),
    backupRows(),
  ];
}

export const forgetButton = (tag) => h("div.buttons", { key: "forget" },
  small(`Forget this ${isPerson(tag) ? "person" : "tag"}'s history`, () => ask({
    title: `Forget where ${getDisplayName(tag)} has been?`,
    text: `${isPerson(tag) ? "This includes all their tags. " : ""}It goes from the history, the recordings, `
      + "“Last seen” and what blepos keeps to learn from. This cannot be undone, and backups are not changed. "
      + "A named tag is recorded again when it is next received.",
    ok: "Forget",
    async submit() {
      const lines = await (await post("history/forget", { tag })).json();
      askAgain();
      set(view, { chosenTag: null });
      toast(lines.join("\n"));
    },
  }), { symbol: "remove" }));
