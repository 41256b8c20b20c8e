// What is wrong, for the top of every tab, whatever the floor.

import { h } from "./dom.js";
import { icon } from "./icons.js";
import { anchors, isBrokerDown, state, view } from "./state.js";
import { count, duration, listed, sentence } from "./words.js";

const NEARLY_FULL = 0.85;

/** Each has a `look`, a `text`, and a `word` for the header. The worst is first. */
export function troubles() {
  if (view.link === "lost") {
    const since = view.heardAt && `This is how it was ${duration((Date.now() - view.heardAt) / 1000)} ago. `;
    return [{ look: "bad", word: "Offline", text: "No connection to blepos", detail: view.refusal || [since, "Trying again…"] }];
  }
  const deaf = (text) => ({ look: "bad", word: "No signal", text });
  const inputs = [
    state.fault && { look: "bad", word: "Fault", text: sentence(state.fault) },
    isBrokerDown() && deaf("The MQTT broker cannot be reached, so nothing arrives from the receivers."),
    ...state.ports.map(({ port, connected }) => !connected && deaf(`${port} is not open. Is the coordinator plugged in?`)),
  ].filter(Boolean);
  const { was_connected, connected, needed, denies } = state.broker ?? {};
  const lesser = [
    was_connected && !connected && !needed && "The MQTT broker cannot be reached, so positions show only here.",
    denies && "The MQTT broker's access list denies blepos its topics, so positions show only here.",
    ...state.ports.map(({ port, uart_load }) => uart_load > NEARLY_FULL && `${port} is nearly full, so reports are being lost.`),
  ].filter(Boolean).map((text) => ({ look: "warn", text }));
  const failures = state.failed_components.map(({ component, cause }) => (
    { look: "bad", word: "Fault", text: `The ${component} component is not working`, detail: cause }));
  const all = anchors();
  const silent = inputs.length ? [] : all.filter(({ look }) => look === "bad");
  if (silent.length && silent.length === all.length) return [deaf("Every receiver is silent, so no tag can be found."), ...failures];
  const names = listed(silent.map(({ label }) => label));
  const some = { look: "warn", word: `${silent.length} silent`, text: `${count(silent.length, "receiver")} silent: ${names}` };
  return [...inputs, ...failures, ...lesser, ...(silent.length ? [{ ...some, isForLive: true }] : [])];
}

export function banner({ look, text, detail, symbol = "warning", act }) {
  return h(act ? "button.banner" : "div.banner", { key: text, class: look, role: !act && "alert", onclick: act },
    icon(symbol), h("span", null, h("span", null, text), detail && h("small", null, detail)));
}
