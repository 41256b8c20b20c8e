// The lists of people: their zones on Live, and their tags on Set up.

import { ask } from "../dialogs.js";
import { h } from "../dom.js";
import { save } from "../edits.js";
import { hasZones, isDeaf, state } from "../state.js";
import { badge, heading, huedBadge, list, row } from "../widgets.js";
import { duration, joined, listed, moment } from "../words.js";
import { findCarriedTag, getPersonHue, listPeople, listTagsOf } from "./state.js";

const isAtHome = (person) => (state.people[person]?.zone ?? "away") !== "away";

/** Returns Live's list of people. A tap passes the person's carried tag to `chooseTag`. */
export function renderPeopleList(chooseTag) {
  const people = listPeople();
  const rows = people.map((person) => row({
    title: person,
    badge: isAtHome(person) ? huedBadge("person", getPersonHue(person)) : badge("person", "muted"),
    act: () => chooseTag(findCarriedTag(person)),
    ...describePerson(person),
  }));
  return people.length > 0 && [heading("People", !isDeaf() && `${people.filter(isAtHome).length} at home`), list("people", rows)];
}

/** Returns the `detail` and `end` of the row of `person`. */
function describePerson(person) {
  const renderStatus = (text) => h("span.muted", null, text);
  if (!state.people[person]) return { detail: listTagsOf(person).length ? null : "Has no tag", end: renderStatus("Not received yet") };
  const { zone, tag, floor, since, available, last_seen: lastSeen } = state.people[person];
  if (zone === "away") return { detail: lastSeen && `Last seen ${moment(lastSeen, state.now - lastSeen)}`, end: renderStatus("Away") };
  const zoneLabel = hasZones() ? zone : "At home";
  if (!available || isDeaf()) return { detail: `Last seen: ${joined(zoneLabel, floor)}`, end: renderStatus("Not known now") };
  return {
    detail: joined(`With ${tag}`, floor),
    end: [h("b", null, zoneLabel), h("small", null, `for ${duration(Math.max(state.now - since, 0))}`)],
  };
}

/** Returns Set up's list of people, in which a tap renames or removes one. */
export function renderPeopleEditor() {
  const rows = listPeople().map((person) => row({
    title: person,
    detail: listed(listTagsOf(person)) || "Has no tag",
    badge: huedBadge("person", getPersonHue(person)),
    act: () => editPerson(person),
  }));
  return rows.length > 0 && [heading("People"), list("people", rows)];
}

function editPerson(person) {
  ask({
    title: person,
    text: "A person is where their tag that moved last is. If you remove the person, the tags stay.",
    fields: [{ name: "name", label: "Name", value: person, required: true, autocapitalize: "words" }],
    submit: ({ name }) => save("config", { edit: "person", was: person, name }, `Changed ${name}`),
    remove: () => save("config", { edit: "remove_person", name: person }, `Removed ${person}`),
  });
}
