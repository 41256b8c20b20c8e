// Naming tags, from those that are heard or by their ids.

import { post } from "../api.js";
import { ask } from "../dialogs.js";
import { h } from "../dom.js";
import { differing, save } from "../edits.js";
import { renderLearningSwitch } from "../learning/switch.js";
import { renderPeopleEditor } from "../people/lists.js";
import { createOwnerFields, resolveOwner } from "../people/owner.js";
import { openPhoneGuide } from "../phones/guide.js";
import { anchorLabel, state, tagHue } from "../state.js";
import { badge, button, heading, huedBadge, list, note, row, strength, toggle } from "../widgets.js";
import { joined } from "../words.js";

const OVERTAKE_DB = 8; // rows that swapped at every flicker could not be tapped

const PICKING_EVERY_MS = 3000;

let order = [];
let toldAt = -Infinity;

export const tagStep = {
  label: "Tags",
  isDone: () => state.listed.length > 0,

  panel(onward) {
    keepPicking();
    const strangers = steadily(state.heard.filter(({ listed }) => !listed));
    const learning = this.isDone() && h("section.card", { key: "learning" }, renderLearningSwitch());
    return {
      body: [
        list("listed", [
          ...state.listed.map(listedRow),
          row({ title: "Add a phone or a watch", detail: "Step by step", badge: badge("phone", "accent"), act: openPhoneGuide }),
        ]),
        !state.switches.learning && learning, // offered above the nearby tags only until it is on
        heading("Nearby", strangers.length > 0 && "tap one to name it"),
        list("heard", strangers.map(strangerRow)),
        note(strangers.length
          ? "Hold your tag against a receiver, and it rises to the top."
          : "No tag without a name is in range."),
        renderPeopleEditor(),
        state.switches.learning && learning,
        (this.isDone() || state.follows_none) && followOthers(),
      ],
      actions: [button("Add by id", add, { symbol: "plus" }), onward],
    };
  },
};

/** Some receivers pass strangers on only while someone is looking. */
function keepPicking() {
  if (performance.now() - toldAt < PICKING_EVERY_MS) return;
  toldAt = performance.now();
  post("picking").catch(() => {}); // an outage shows by itself
}

function steadily(tags) {
  const rank = ({ tag }) => (order.includes(tag) ? order.indexOf(tag) : order.length);
  const sorted = [];
  for (const tag of tags.sort((a, b) => rank(a) - rank(b))) {
    const overtaken = sorted.findIndex(({ level_dbm }) => tag.level_dbm > level_dbm + OVERTAKE_DB);
    sorted.splice(overtaken < 0 ? sorted.length : overtaken, 0, tag);
  }
  order = sorted.map(({ tag }) => tag);
  return sorted;
}

function listedRow(tag) {
  const { name, id, owner } = tag;
  const battery = state.batteries[name];
  return row({
    title: name,
    detail: joined(owner, id ?? "Known by its IRK", battery != null && `battery ${battery}%`),
    badge: huedBadge("tag", tagHue(name)),
    end: strength(state.heard.find((heard) => heard.listed && heard.tag === name)),
    act: () => editTag(tag),
  });
}

export function editTag(tag) {
  const was = tag.name;
  const timeoutField = (name, label) => ({ name, label, value: tag[name], type: "number", min: 2, max: 86_400, placeholder: "The usual" });
  ask({
    title: `Edit ${was}`,
    fields: [
      nameField(was),
      ...createOwnerFields(tag.owner),
      timeoutField("away_after_s", "Away after a silence of, s"),
      state.inputs?.discovery && timeoutField("not_home_after_s", "Not home, in Home Assistant, after a silence of, s"),
    ].filter(Boolean),
    submit: (values) => save("config", { edit: "tag", was, name: was, ...differing(resolveOwner(values), tag) }, `Changed ${values.name}`),
    remove: () => save("config", { edit: "remove_tag", name: was }, `Removed ${was}`),
  });
}

function strangerRow(heard) {
  return row({
    key: heard.tag,
    title: heard.tag,
    detail: joined(heard.name, `Nearest to ${anchorLabel(heard.anchor)}`),
    badge: badge("tag", "muted"),
    end: strength(heard),
    act: () => ask({
      title: `Name ${heard.tag}`,
      text: !state.listed.length && !state.track_unlisted && !state.follows_none && "Once a tag has a name, only named tags are followed.",
      fields: [nameField(heard.name), ...createOwnerFields(null)],
      submit: (values) => save("config", { edit: "tag", ...resolveOwner(values), id: heard.tag }, `Named ${values.name}`),
    }),
  });
}

const nameField = (value) => ({ name: "name", label: "Name", value, placeholder: "keys", required: true });

function add() {
  ask({
    title: "Add a tag",
    text: "A phone changes its address, so give its IRK. That is never shown again.",
    fields: [
      nameField(),
      { name: "id", label: "Address, iBeacon id or ESPresense id", placeholder: "fe:d7:ce:a7:5c:be" },
      { name: "irk", label: "Or its IRK", type: "password" },
      ...createOwnerFields(null),
    ],
    submit: (values) => save("config", { edit: "tag", ...resolveOwner(values) }, `Added ${values.name}`),
  });
}

function followOthers() {
  return toggle("Follow tags without a name too", state.track_unlisted,
    (on) => save("config", { edit: "track_unlisted", on }, `Following ${on ? "all" : "named"} tags`));
}
