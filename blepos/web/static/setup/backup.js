// Saving a backup, and restoring one.

import { request } from "../api.js";
import { ask, chooseFile, toast } from "../dialogs.js";
import { dayOf } from "../history/clock.js";
import { state } from "../state.js";
import { badge, heading, list, note, row } from "../widgets.js";

const SAVED_MS = 60_000; // for the browser to take the file

export const restoreRow = () =>
  row({ title: "Restore a backup", badge: badge("upload", "muted"), act: () => chooseFile("", confirmRestore) });

export const backupRows = () => [
  heading("Backup"),
  note("The settings, plans, survey, model and history in one file. It shows where people have been "
    + "and holds their phones' keys, so keep it private."),
  list("backup", [row({ title: "Save a backup", badge: badge("download", "muted"), act: download }), restoreRow()]),
];

async function download() {
  toast("Making the backup…");
  const response = await request("backup", { method: "POST" });
  const href = URL.createObjectURL(await response.blob());
  // Not .zip, which Safari would unpack.
  Object.assign(document.createElement("a"), { href, download: `blepos-${dayOf(state.now)}.backup` }).click();
  setTimeout(() => URL.revokeObjectURL(href), SAVED_MS);
  const notes = decodeURIComponent(response.headers.get("Blepos-Notes") ?? "").split("\n");
  const historyNotes = notes.filter((text) => text.startsWith("The history"));
  toast(["The backup is made. It holds no password file.", ...historyNotes].join("\n"));
}

function confirmRestore(file) {
  const upload = new AbortController();
  const dialog = ask({
    title: `Restore ${file.name}?`,
    text: "It takes the place of the settings, survey, model and history here, which are set aside in a "
      + "folder. This page keeps its address and its token. blepos then restarts.",
    ok: "Restore",
    async submit() {
      const lines = await (await request("backup/restore", { method: "POST", body: file, signal: upload.signal })).json();
      toast(lines.join("\n"));
    },
  });
  dialog.addEventListener("close", () => upload.abort());
}
