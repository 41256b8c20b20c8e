// One tag on Live: where it is or was, and what each anchor hears of it.

import { post } from "../api.js";
import { h } from "../dom.js";
import { findCarrier, findOwner } from "../people/state.js";
import { editTag } from "../setup/tags.js";
import { liveSlots } from "../slots.js";
import { ageOf, anchors, hasZones, isDeaf, positions, set, state, tagHue } from "../state.js";
import { badge, heading, huedBadge, list, note, row, strength } from "../widgets.js";
import { count, duration, joined, metres, moment, percent, spot } from "../words.js";

const FRESH_S = 5;
const STILL_FROM_S = 60;
const LOW_BATTERY = 20;
const ASK_EVERY_MS = 1000;
const MAX_ROWS = 40;

const hearing = { tag: null, levels: {}, askedAt: -Infinity };

export const isUnheard = (tag) => isDeaf() || state.unavailable.includes(tag);

export function tagRow(tag, act) {
  const [position, last] = [positions.get(tag), state.left[tag]];
  const battery = state.batteries[tag];
  const where = ({ zone, floor, x, y }) => joined(zone ?? (hasZones() && "elsewhere"), floor, x != null && spot([x, y]));
  const lowBattery = battery <= LOW_BATTERY && h("small.bad", null, `battery ${battery}%`);
  if (!position || isUnheard(tag)) {
    const seen = position ?? last;
    return row({
      title: tag,
      badge: badge("tag", "muted"),
      detail: seen && `Last seen ${moment(seen.time, ageOf(seen))}: ${where(seen)}`,
      end: [h("span.muted", null, isUnheard(tag) ? "Not known now" : last ? "Away" : "Not received"), lowBattery],
      act,
    });
  }
  const { accuracy, probability } = position;
  const age = ageOf(position) > FRESH_S && `${duration(ageOf(position))} ago`;
  return row({
    title: tag,
    badge: huedBadge("tag", tagHue(tag)),
    detail: where(position),
    end: [
      accuracy != null ? `± ${metres(accuracy)}` : probability != null && hasZones() && `${percent(probability)} sure`,
      lowBattery || h("small", null, age || count(position.anchors, "receiver")),
    ],
    act,
  });
}

export function tagCard(tag) {
  askLevels(tag);
  return [
    list("tag", [tagRow(tag)]),
    note(facts(tag)),
    liveSlots.tag.map((slot) => slot(tag)),
    state.mode !== "replay" && [levelList(tag), awayRow(tag)],
  ];
}

function facts(tag) {
  const { accuracy, probability, still_since: since, zone } = (!isUnheard(tag) && positions.get(tag)) || {};
  const owner = findOwner(tag);
  return [
    owner && (findCarrier(tag) || !state.people[owner] ? `It belongs to ${owner}.` : `It belongs to ${owner}, who is placed by ${state.people[owner].tag}.`),
    accuracy != null && `It is within its circle, ${metres(accuracy)} round the dot, 19 times in 20.`,
    probability != null && hasZones() && `The chance that it is ${zone ? `in ${zone}` : "in no room"} is ${percent(probability)}.`,
    since != null && state.now - since > STILL_FROM_S && `It has been still for ${duration(state.now - since)}.`,
    state.batteries[tag] != null && `Its battery is at ${state.batteries[tag]}%.`,
  ].filter(Boolean).join(" ");
}

async function askLevels(tag) {
  if (state.mode === "replay" || (tag === hearing.tag && performance.now() - hearing.askedAt < ASK_EVERY_MS)) return;
  Object.assign(hearing, { askedAt: performance.now() }, tag !== hearing.tag && { tag, levels: {} });
  const levels = await post("levels", { tag }, ASK_EVERY_MS).then((response) => response.json()).catch(() => null);
  if (levels && tag === hearing.tag) set(hearing, { levels });
}

function levelList() {
  const { levels } = hearing;
  const hears = ({ key }) => key in levels;
  const rows = anchors().sort((a, b) => hears(b) - hears(a)).slice(0, MAX_ROWS).map(({ key, label, look, word, zone }) => row({
    key,
    title: label,
    badge: badge("anchor", hears({ key }) ? look : "muted"),
    detail: joined(zone !== label && zone, look !== "good" && word, levels[key] && `${duration(ageOf(levels[key]))} ago`),
    end: strength(levels[key]),
  }));
  return [heading("Signal at each receiver"), list("levels", rows)];
}

function awayRow(tag) {
  const listed = state.listed.find(({ name }) => name === tag);
  return listed && list("away", [row({
    title: listed.away_after_s ? `Away after ${duration(listed.away_after_s)} of silence` : "Away after the usual silence",
    detail: state.editable && "Tap to change",
    badge: badge("clock", "muted"),
    act: state.editable && (() => editTag(listed)),
  })]);
}
