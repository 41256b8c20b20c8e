// The pieces that every tab is made of.

import { attempt } from "./dialogs.js";
import { h } from "./dom.js";
import { icon } from "./icons.js";
import { dbm } from "./words.js";

const [FAINT_DBM, LOUD_DBM] = [-100, -35];

/** `act` may be slow or fail: the button waits for it, and a failure is shown. */
export function button(label, act, { look = "", symbol, disabled = false, title } = {}) {
  const onclick = async ({ currentTarget: pressed }) => {
    if (pressed.busy) return;
    pressed.busy = true;
    await attempt(act);
    pressed.busy = false;
  };
  const properties = { key: label ?? title, class: look, disabled, title, "aria-label": title };
  return h("button.button", { ...properties, type: "button", onclick }, symbol && icon(symbol), label);
}

export const primary = (label, act, options) => button(label, act, { look: "primary", ...options });
export const small = (label, act, options) => button(label, act, { look: "small", ...options });
export const quiet = (symbol, title, act) => button(null, act, { look: "quiet", symbol, title });

/** Each choice has an `id` and a `label`, and is ticked if `done`. */
export function segments(choices, chosen, choose) {
  const segment = ({ id, label, done, disabled }) =>
    h("button", { "aria-pressed": id === chosen, disabled, onclick: () => choose(id) },
      done && icon("check"), label);
  return h("div.segments", { key: "segments" }, choices.map(segment));
}

export function row({ key, badge, title, detail, end, act, chosen, after }) {
  return h("li", { key: key ?? title, class: chosen && "chosen" },
    h(act ? "button.row" : "div.row", { onclick: act ? () => attempt(act) : null },
      badge,
      h("span.words", null, title, detail && h("small", null, detail)),
      end && h("span.end", null, end)),
    after);
}

export const list = (key, rows) => rows.length > 0 && h("ul.list", { key }, rows);
export const heading = (text, aside) => h("h3", { key: text }, text, h("span", null, aside));
export const note = (...text) => h("p", null, text);
export const badge = (symbol, look, more) => h("span.badge", { class: look, ...more }, icon(symbol));
export const huedBadge = (symbol, hue) => badge(symbol, "hued", { "--hue": hue });

export function notice(text, look = "warn") {
  return text && h("div.notice", { key: text, class: look, role: "alert" },
    icon("warning"), h("span", null, text));
}

/** With no `share`, it only shows that something goes on. */
export function bar(share, label) {
  const percent = share == null ? null : Math.round(share * 100);
  return h("div.bar",
    { class: share == null && "waiting", role: "progressbar", "aria-label": label, "aria-valuenow": percent },
    h("i", { "--share": share }));
}

export function strength(heard) {
  if (!heard) return h("span.muted", null, "Not received");
  const share = (heard.level_dbm - FAINT_DBM) / (LOUD_DBM - FAINT_DBM);
  return [dbm(heard.level_dbm), bar(Math.min(Math.max(share, 0), 1), "Signal")];
}

export function card(title, aside, ...content) {
  return h("section.card", null,
    h("header", null, h("span", null, title), aside && h("span.muted", null, aside)), content);
}

/** It is ticked when the daemon says so, not when it is tapped. */
export function toggle(label, isOn, turn) {
  const onclick = (event) => {
    event.preventDefault();
    attempt(() => turn(!isOn));
  };
  return h("label.check", { key: label }, h("input", { type: "checkbox", checked: isOn, onclick }), label);
}

/** `options` are pairs of a value and its label. */
export function choice(label, options, chosen, choose) {
  const onchange = ({ target }) => choose(options[target.selectedIndex][0]);
  return h("label.field.short", { key: label }, h("span", null, label),
    h("select", { onchange },
      options.map(([value, text]) => h("option", { key: value, selected: value === chosen }, text))));
}
