// Live: where the tags are, who is in each room, and how the anchors are doing.

import { h } from "../dom.js";
import { renderQuestionCard } from "../learning/question.js";
import { anchorsHere, drawAnchors } from "../map/anchors.js";
import { touched } from "../map/camera.js";
import { followChosen } from "../map/follow.js";
import { planFault } from "../map/plans.js";
import { drawLastSeen, drawTags, marksHere, moveTags } from "../map/tags.js";
import { renderPeopleList } from "../people/lists.js";
import { findCarrier, findOwner, listPeople, listPeopleIn } from "../people/state.js";
import { liveSlots } from "../slots.js";
import { anchors, isDeaf, openTab, positions, set, state, view, zoneHue } from "../state.js";
import { badge, button, card, heading, huedBadge, list, note, notice, primary, row } from "../widgets.js";
import { byName, joined, listed, plain, sentence } from "../words.js";
import { board } from "./board.js";
import { isUnheard, tagCard, tagRow } from "./tag-card.js";

const MAX_ROWS = 40;
const SEARCH_FROM = 6;

const search = { text: "" };
let shownAnchors = [];

const allTags = () => [...new Set([...state.listed.map(({ name }) => name), ...positions.keys(), ...Object.keys(state.left)])];
const choose = (tag) => set(view, { chosenTag: tag ?? null });

export const live = {
  label: "Live",
  symbol: "live",

  panel() {
    shownAnchors = anchorsHere();
    const common = { cover: liveBoard(), top: liveSlots.top.length > 0 && liveSlots.top.map((slot) => slot()) };
    if (state.model && allTags().includes(view.chosenTag)) {
      const back = button("All tags", () => choose(null), { symbol: "back" });
      return { ...common, key: `tag ${view.chosenTag}`, body: tagCard(view.chosenTag), actions: back };
    }
    const next = !state.model && nextStep();
    return {
      ...common,
      body: [
        notice(sentence(planFault())),
        renderQuestionCard(),
        next ? card("No positions yet", null, h("p", null, next.text)) : [renderPeopleList(choose), tagList(), !common.cover && roomList()],
        state.mode !== "replay" && anchorList(),
        state.inputs?.any !== false && state.broker && !state.broker.was_connected && !state.broker.needed
          && note("No MQTT broker is connected, so positions show only here."),
      ],
      actions: next && state.editable && primary(next.label, () => openTab(next.tab)),
    };
  },

  tap: (place) => choose(touched(marksHere(), place, ({ at }) => at)?.tag),

  draw(pen, now) {
    const isMoving = [moveTags(now), followChosen(now)].includes(true);
    drawAnchors(pen, shownAnchors);
    drawTags(pen);
    drawLastSeen(pen, view.chosenTag);
    return isMoving;
  },
};

function nextStep() {
  if (state.training) return { tab: "train", label: "Watch the training", text: "A model is being made." };
  if (state.survey.files) return { tab: "train", label: "Go to training", text: "Train a model from your survey." };
  const text = "Set the site up, survey it with a tag in your hand, and train a model.";
  return state.site.name ? { tab: "survey", label: "Go to the survey", text } : { tab: "setup", label: "Start", text };
}

/** A function that gives the tags in a zone, but for those that stand for a person. */
function occupancy() {
  const tags = new Map();
  for (const { tag, zone } of positions.values()) (tags.get(zone) ?? tags.set(zone, []).get(zone)).push(tag);
  return (zone) => (tags.get(zone) ?? []).filter((tag) => !findCarrier(tag)).sort(byName);
}

/** For a model of zones alone. */
export function liveBoard() {
  const tagsIn = occupancy();
  const room = ([zone, floor]) => ({ zone, detail: joined(floor, isDeaf() && "Not known now"), people: listPeopleIn(zone), tags: tagsIn(zone) });
  return state.model?.rooms && board(state.model.rooms.map(room), null, { choose, isFaint: isUnheard });
}

function roomList() {
  const tagsIn = occupancy();
  const rows = state.site.zones.map(({ name }) => ({ name, people: listPeopleIn(name), tags: tagsIn(name) }))
    .filter(({ people, tags }) => people.length + tags.length).slice(0, MAX_ROWS).map(({ name, people, tags }) => row({
      title: name,
      detail: listed([...people, ...tags], 8),
      badge: huedBadge("zone", zoneHue(name)),
      end: h("b", null, listPeople().length ? people.length : tags.length),
    }));
  return rows.length > 0 && [heading(isDeaf() ? "Last seen in each room" : "In each room", listPeople().length > 0 && "people"), list("rooms", rows)];
}

function tagList() {
  const ids = new Map(state.listed.map(({ name, id }) => [name, id]));
  const all = allTags();
  const isSearched = all.length >= SEARCH_FROM;
  const matches = (tag) => [tag, ids.get(tag), findOwner(tag), (positions.get(tag) ?? state.left[tag])?.zone]
    .some((text) => plain(text ?? "").includes(plain(search.text)));
  const found = all.filter((tag) => !isSearched || matches(tag))
    .sort((a, b) => ids.has(b) - ids.has(a) || byName(a, b));
  const shown = found.slice(0, MAX_ROWS);
  const oninput = ({ target }) => set(search, { text: target.value });
  const whenNone = state.follows_none ? "No tag is followed. Name one under Set up." : "No tag is being received. Switch one on near a receiver.";
  return [
    heading("Tags", !isDeaf() && `${positions.size} in range`),
    isSearched && h("input", {
      type: "search", placeholder: "Find a name, an address or a room", "aria-label": "Find", value: search.text, oninput,
    }),
    list("tags", shown.map((tag) => tagRow(tag, () => choose(tag)))),
    found.length > shown.length && note(`And ${found.length - shown.length} more.`),
    !found.length && note(all.length ? "None matches." : whenNone),
    marksHere().length > 0 && note("A tag is within its circle 19 times in 20. Tap one to follow it."),
  ];
}

function anchorList() {
  const all = anchors().sort((a, b) => (a.look === "good") - (b.look === "good") || byName(a.label, b.label));
  const rows = all.slice(0, MAX_ROWS).map(({ key, label, look, word, detail }) =>
    row({ key, title: label, detail, badge: badge("anchor", look), end: h("b", { class: look }, word) }));
  const heard = all.filter(({ look }) => look === "good" || look === "warn");
  return [
    heading("Receivers", `${heard.length} of ${all.length} working`),
    list("anchors", rows),
    all.length > rows.length && note(`And ${all.length - rows.length} more.`),
  ];
}
