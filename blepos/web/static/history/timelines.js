// A strip of zones for each tag, and the chosen tag's visits.

import { h } from "../dom.js";
import { set, view, zoneHue } from "../state.js";
import { heading, huedBadge, badge, list, note, row, small } from "../widgets.js";
import { byName, count, joined, plain } from "../words.js";
import { asked } from "./asking.js";
import { dayOf, formatTime, spent } from "./clock.js";
import { getVisibleRange, playedTime, player, seek } from "./player.js";

const MAX_ROWS = 40;
const SEARCH_FROM = 6;
const PERSON_PREFIX = "person/";

const search = { text: "" };
const paging = { subject: null, offset: 0 };

export const isPerson = (name) => name.startsWith(PERSON_PREFIX);
export const getDisplayName = (name) => (isPerson(name) ? name.slice(PERSON_PREFIX.length) : name);

const isZone = (zone) => zone !== "away" && zone !== "elsewhere";
const paint = (zone) => (isZone(zone) ? { class: "hued", "--hue": zoneHue(zone) } : { class: zone });

export function choose(tag, floor) {
  set(view, tag === view.chosenTag ? { chosenTag: null } : { chosenTag: tag, ...(floor && { floor }) });
}

/** `details(tag)` goes under the chosen one. */
export function timelines(all, places, subject, details) {
  const found = all.filter((tag) => all.length < SEARCH_FROM || plain(getDisplayName(tag)).includes(plain(search.text)))
    .sort((a, b) => isPerson(b) - isPerson(a) || byName(a, b));
  const tags = found.slice(0, MAX_ROWS);
  if (all.includes(view.chosenTag) && !tags.includes(view.chosenTag)) tags.splice(0, 1, view.chosenTag);
  const runs = new Map(Object.entries(asked("timelines", { ...getVisibleRange(), tags }, subject) ?? {}));
  const zones = [...new Set([...runs.values()].flat().map(([, , zone]) => zone))].sort(byName);
  const oninput = ({ target }) => set(search, { text: target.value });
  return [
    all.length >= SEARCH_FROM
      && h("input", { type: "search", placeholder: "Find a person or a tag", "aria-label": "Find", value: search.text, oninput }),
    tags.map((tag) => [
      timeline(tag, runs.get(tag) ?? [], places ? places.get(tag) : { zone: "not loaded" }),
      tag === view.chosenTag && [visitsOf(tag, subject), details(tag)],
    ]),
    found.length > tags.length && note(`And ${found.length - tags.length} more.`),
    h("div.legend", { key: "legend" },
      zones.map((zone) => h("small", { key: zone }, h("i", paint(zone)), zone)),
      h("small", null, h("i.gap"), "not known")),
  ];
}

function timeline(tag, runs, place) {
  const { start, end } = getVisibleRange();
  const onclick = ({ clientX, currentTarget }) => {
    const { left, width } = currentTarget.getBoundingClientRect();
    seek(start + ((end - start) * (clientX - left)) / width);
  };
  return h("div.timeline", { key: `tag ${tag}`, class: tag === view.chosenTag && "chosen" },
    h("button", { "aria-expanded": tag === view.chosenTag, onclick: () => choose(tag, place?.floor) },
      h("b", null, getDisplayName(tag), isPerson(tag) && h("small", null, " person")),
      h("span.muted", null, joined(place?.zone ?? "not known", place?.floor))),
    h("div.strip.gap", { onclick, "--at": (playedTime() - start) / (end - start) },
      runs.map(([from, to, zone]) => h("i", { ...paint(zone), title: zone, "--from": from, "--to": to }))));
}

function visitsOf(tag, subject) {
  const tagSubject = `${subject} ${tag}`;
  if (paging.subject !== tagSubject) Object.assign(paging, { subject: tagSubject, offset: 0 });
  const request = { ...getVisibleRange(), tags: [tag], offset: paging.offset };
  const { visits, dwell, offset, total, page_size: pageSize } = asked("visits", request, tagSubject) ?? {};
  if (!visits) return null;
  const symbol = (zone) => (isZone(zone) ? huedBadge("zone", zoneHue(zone)) : badge("zone", "muted"));
  const time = playedTime();
  const formatPeriod = (entered, left) => {
    const withDate = [entered, left ?? entered].some((at) => dayOf(at) !== dayOf(player.span.start));
    return `${formatTime(entered, withDate)} to ${left === null ? "now" : formatTime(left, withDate)}`;
  };
  const renderPageButton = (label, pageOffset) =>
    small(label, () => set(paging, { offset: pageOffset }), { disabled: pageOffset < 0 || pageOffset >= total });
  return [
    heading("Time spent"),
    list("dwell", dwell.map(({ zone, seconds, visits: number }) =>
      row({ title: zone, badge: symbol(zone), detail: count(number, "visit"), end: spent(seconds) }))),
    h("details", { key: "visits" },
      h("summary", null, count(total, "visit")),
      total > pageSize && h("div.pages", { key: "pages" },
        renderPageButton("Earlier", offset - pageSize),
        h("small", null, `${offset + 1} to ${offset + visits.length}`),
        renderPageButton("Later", offset + pageSize)),
      list("visits", visits.map(({ zone, entered, left, seconds, cut }) => row({
        key: entered,
        title: zone,
        detail: joined(formatPeriod(entered, left), cut && "then not known"),
        end: spent(seconds),
        chosen: entered <= time && time < entered + seconds,
        act: () => seek(entered),
      })))),
  ];
}
