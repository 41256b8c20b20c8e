// Queries of the feed's `people`, which maps each name to a person's state or to null.

import { state, tagHue } from "../state.js";

export const listPeople = () => Object.keys(state.people);

export const listTagsOf = (person) => state.listed.filter(({ owner }) => owner === person).map(({ name }) => name);

export const findOwner = (tag) => state.listed.find(({ name }) => name === tag)?.owner ?? null;

/** Returns the tag that gives the zone of `person`, or their first tag if they have no zone yet. */
export const findCarriedTag = (person) => state.people[person]?.tag ?? listTagsOf(person)[0];

/** Returns the person whose zone comes from `tag`, or null. */
export function findCarrier(tag) {
  const owner = findOwner(tag);
  return owner && state.people[owner]?.tag === tag ? owner : null;
}

export const listPeopleIn = (zone) => listPeople().filter((person) => state.people[person]?.zone === zone);

export const getPersonHue = (person) => tagHue(findCarriedTag(person) ?? person);
