// Questions about anchors: one's details, who takes over from a broken one, and the rooms of all.

import { ask } from "../dialogs.js";
import { differing, save } from "../edits.js";
import { anchors, isPlaced, shortId, state, view } from "../state.js";
import { joined } from "../words.js";

const USUAL_HEIGHT_M = 2;

const roomField = (name, label, value) => ({ name, label, value, placeholder: "Leave empty if in none" });

export function editAnchor(anchor) {
  const number = (name, label, value, more) => ({ name, label, value, type: "number", min: -1e7, max: 1e7, short: true, ...more });
  const old = { z: USUAL_HEIGHT_M, ...anchor };
  ask({
    title: `Receiver ${anchor.id}`,
    text: joined(anchor.word, anchor.detail),
    fields: [
      { name: "name", label: "Name", value: anchor.name, short: true },
      { name: "zone", label: "Room", value: anchor.zone, short: true, class: "ends-row" },
      number("x", "x, m", anchor.x),
      number("y", "y, m", anchor.y),
      number("z", "Height, m", old.z, { required: true }),
    ],
    submit(values) {
      const floor = anchor.floor ?? (isPlaced(values) ? view.floor : null);
      return save("site", { edit: "anchor", id: anchor.id, ...differing({ ...values, floor }, old) }, "Saved the receiver");
    },
    remove: anchor.saved && (() => save("site", { edit: "remove_anchor", id: anchor.id }, "Removed the receiver")),
    other: (anchor.saved || anchor.isInModel) && { label: "Replace it with another…", act: () => replace(anchor) },
  });
}

function replace(anchor) {
  const spare = anchors().filter(({ saved, isInModel }) => !saved && !isInModel);
  if (!spare.length) throw new Error("No new receiver has reported. Put it where this one was, and switch it on");
  ask({
    title: `Replace ${anchor.label}`,
    text: "The new one takes over its name, its place, its survey and its part of the model.",
    fields: [{ name: "by", label: "New receiver", options: spare.map(({ id }) => id) }],
    ok: "Replace",
    submit: ({ by }) => save("site", { edit: "replace_anchor", id: anchor.id, by }, `Replaced ${shortId(anchor.label)}`),
  });
}

/** Receivers are mostly named after their rooms, and the rig's anchors never. */
const guessRoom = ({ label }) => (shortId(label) === label ? label.replaceAll("_", " ") : null);

export function askRooms(then) {
  const all = anchors();
  const isFirst = !all.some(({ zone }) => zone);
  ask({
    title: "Which room is each in?",
    text: !state.model && "That is enough for a first model, which is made at once.",
    fields: all.map((anchor) => roomField(anchor.key, anchor.label, isFirst ? guessRoom(anchor) : anchor.zone)),
    async submit(values) {
      if (!state.model && new Set(Object.values(values).filter(Boolean)).size < 2) throw new Error("Name two rooms or more");
      const moved = all.filter(({ key, zone }) => values[key] !== (zone ?? null));
      const zones = Object.fromEntries(moved.map(({ id, key }) => [id, values[key]]));
      await save("site", { edit: "rooms", zones }, "Saved the rooms");
      then();
    },
  });
}
