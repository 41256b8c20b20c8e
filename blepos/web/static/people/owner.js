// The dialog fields that ask who carries a tag.

import { state } from "../state.js";

const PERSON_PREFIX = "person:"; // keeps a person's name distinct from the other choices
const NEW_PERSON = "new-person";
const NO_OWNER = "no-owner";

/** Returns the fields with `owner` selected. A null `owner` selects "a pet or a thing"; undefined selects no existing person. */
export function createOwnerFields(owner) {
  const people = Object.keys(state.people).map((name) => [PERSON_PREFIX + name, name]);
  const unsetValue = people.length ? null : NEW_PERSON;
  return [
    {
      name: "owner",
      label: "Whose is it?",
      type: "radio",
      value: owner ? PERSON_PREFIX + owner : owner === null ? NO_OWNER : unsetValue,
      options: [...people, [NEW_PERSON, people.length ? "Another person" : "A person"], [NO_OWNER, "A pet or a thing"]],
    },
    { name: "new_owner", label: "The person's name", class: "new-owner", autocapitalize: "words" },
  ];
}

/** Returns a dialog's `values` with the owner fields reduced to `owner`: a person's name, or null. */
export function resolveOwner({ owner, new_owner: newOwner, ...values }) {
  if (owner === NO_OWNER) return { ...values, owner: null };
  if (owner !== NEW_PERSON) return { ...values, owner: owner.slice(PERSON_PREFIX.length) };
  if (!newOwner) throw new Error("Give the person's name");
  const existingName = Object.keys(state.people).find((name) => name.toLowerCase() === newOwner.toLowerCase());
  return { ...values, owner: existingName ?? newOwner };
}
