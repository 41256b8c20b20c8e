// Saving changes to the site and the configuration.

import { post } from "./api.js";
import { ask, Cancelled, seenVersions, toast } from "./dialogs.js";
import { state, until } from "./state.js";
import { undoable } from "./undo.js";
import { sentence } from "./words.js";

const SHOWN_WITHIN_MS = 1500;

export const edits = undoable("edits", ({ change }) => send("undo", { change }), ({ change }) => state.changes?.includes(change));

/** Changes the "site" or the "config", unless that part of it has changed since it was seen. */
export function save(file, edit, news) {
  const seen = seenVersions()?.[file];
  return sendUndoably(file, edit, news, SHOWN_WITHIN_MS, seen && { seen });
}

export async function sendUndoably(path, body, news, patienceMs, terms) {
  const saved = await send(path, body, terms, patienceMs);
  edits.add({ change: saved.change, news });
  toast(news, { undo: edits.undo });
  return saved;
}

/** Those of the `values` that differ from the `old` ones. */
export const differing = (values, old) =>
  Object.fromEntries(Object.entries(values).filter(([key, value]) => value !== (old[key] ?? null)));

/** It ends once the page shows the change, so that the next one starts from there. */
export async function send(path, body, terms, patienceMs = SHOWN_WITHIN_MS) {
  const submit = (more) => post(`${path}?${new URLSearchParams({ ...terms, ...more })}`, body).then((r) => r.json());
  const saved = await submit().catch((error) => {
    if (error.status !== 409) throw error;
    return withoutModel(error.message, () => submit({ lose_model: true }));
  });
  const isShown = () => Object.entries(saved.versions).every(([file, version]) => state.versions?.[file] === version);
  await until(isShown, patienceMs);
  return saved;
}

function withoutModel(cause, submit) {
  return new Promise((resolve, reject) => ask({
    title: "Set the model aside?",
    text: `It would no longer fit the site. ${sentence(cause)} Positions stop until you do, or undo this.`,
    ok: "Go on",
    submit: () => submit().then(resolve),
  }).addEventListener("close", () => reject(new Cancelled())));
}
