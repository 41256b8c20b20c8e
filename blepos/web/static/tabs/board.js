// Rooms as cards, in place of the map, where there are no coordinates.

import { attempt } from "../dialogs.js";
import { h } from "../dom.js";
import { icon } from "../icons.js";
import { findCarriedTag } from "../people/state.js";
import { tagHue, zoneHue } from "../state.js";

const MAX_CHIPS = 30;

/** Each room has a `zone`, and may have a `detail`, `people`, `tags`, `more` to show and an `act`. */
export function board(rooms, whenEmpty, { choose, isFaint } = {}) {
  const chip = (tag) => h(choose ? "button.chip" : "span.chip",
    { key: tag, class: isFaint?.(tag) && "faint", "--hue": tagHue(tag), onclick: choose && (() => choose(tag)) }, tag);
  const personChip = (person) => h(choose ? "button.chip.person" : "span.chip.person", {
    key: `person ${person}`,
    class: isFaint?.(findCarriedTag(person)) && "faint",
    onclick: choose && (() => choose(findCarriedTag(person))),
  }, icon("person"), person);
  const room = ({ zone, detail, people = [], tags = [], more, act }) =>
    h(act ? "button.room.hued" : "div.room.hued",
      { key: zone, "--hue": zoneHue(zone), onclick: act && (() => attempt(act)) },
      h("b", null, zone, detail && h("small", null, detail)),
      h("span.chips", null,
        people.map(personChip),
        tags.slice(0, MAX_CHIPS).map(chip),
        tags.length > MAX_CHIPS && h("small", null, `and ${tags.length - MAX_CHIPS} more`)),
      more);
  return h("div.board", { key: "board" }, rooms.length ? rooms.map(room) : h("p", null, whenEmpty));
}
