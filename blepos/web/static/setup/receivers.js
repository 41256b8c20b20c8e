// The first run: the broker, the kinds of receiver on it, the rig's port, and ESPresense-companion's file.

import { post } from "../api.js";
import { ask, chooseFile, seenVersions, toast } from "../dialogs.js";
import { h } from "../dom.js";
import { send, sendUndoably } from "../edits.js";
import { set, state, until, view } from "../state.js";
import { badge, card, list, primary, row } from "../widgets.js";
import { count, listed, sentence } from "../words.js";
import { restoreRow } from "./backup.js";

const RESTART_MS = 20_000;

export const hasInputs = () => state.inputs?.any ?? true;

/** In place of the steps, until there is something to listen to. */
export function welcome() {
  const { broker } = state.inputs;
  return {
    cover: h("div.board", { key: "board" }, h("p", null, "Your rooms, and who is in them, will show here.")),
    isTall: true,
    body: [
      card("Find your receivers", null, h("p", null, broker
        ? `blepos looks for them on your MQTT broker, ${broker}.`
        : "Give your MQTT broker's address and login.")),
      list("other ways", [importRow(), ...portRows(), restoreRow()]),
    ],
    actions: primary(broker ? "Look for receivers" : "Connect", connect),
  };
}

export function receiversRow() {
  const { kinds, broker } = state.inputs;
  const on = kinds.filter((kind) => kind.on).map(({ what }) => what);
  return row({ key: "receivers", title: "Receivers on MQTT", detail: on.length ? `${on.join("; ")}, on ${broker}` : "None", badge: badge("setup", "muted"), act: connect });
}

/** There are none if a flag or the add-on gives the ports. */
export function portRows() {
  const { ports } = state.inputs;
  const portRow = (title, port, index) =>
    row({ key: `port ${index}`, title, detail: port ?? "On a serial port", badge: badge(port ? "anchor" : "plus", "muted"), act: () => askPort(port, index) });
  return ports ? [...ports.map((port, index) => portRow("ZigBee coordinator", port, index)), portRow("Add a ZigBee rig's coordinator")] : [];
}

async function askPort(old, index) {
  const found = await (await post("ports")).json();
  const put = async (port, news) => {
    await sendUndoably("port", { port, index }, news, RESTART_MS, { seen: seenVersions().config });
    set(view, { step: "Receivers" });
  };
  ask({
    title: "The coordinator's port",
    text: found.length
      ? "Choose the rig's own, not the stick of Zigbee2MQTT or ZHA."
      : "No USB serial adapter is plugged in. Plug it in and open this again, or give the port's path.",
    fields: [{ name: "port", label: "Port", value: old, placeholder: "/dev/ttyUSB0", suggestions: found, required: true }],
    ok: "Listen",
    busy: "Starting…",
    submit: ({ port }) => put(port, "Listening to the rig"),
    remove: old && (() => put(null, "Removed the coordinator")),
  });
}

export const importRow = () =>
  row({ title: "Import from ESPresense-companion", detail: "Its config.yaml", badge: badge("upload", "muted"), act: importSite });

function connect() {
  const { broker, is_fixed: isFixed } = state.inputs;
  const dialog = ask({
    title: "MQTT broker",
    text: broker ? `blepos uses ${broker}.${isFixed ? "" : " Leave these empty to keep it."}` : "The password is kept in a file that only blepos can read.",
    fields: isFixed ? [] : [
      { name: "address", label: "Address", placeholder: "192.168.1.10", inputmode: "url", required: !broker },
      { name: "username", label: "User name", short: true },
      { name: "password", label: "Password", type: "password", short: true, verbatim: true },
    ],
    ok: "Look for receivers",
    busy: "Looking…",
    async submit(values, { signal }) {
      if (!values.address && (values.username || values.password)) throw new Error("Give the address too");
      const login = values.address ? values : null;
      const found = await (await post("receivers/look", { login })).json();
      if (!signal.aborted) choose(login, found);
    },
  });
  if (isFixed) dialog.querySelector("form").requestSubmit(); // there is nothing to ask
}

function choose(login, found) {
  const { kinds, any, discovery } = state.inputs;
  const tick = (name, label, value) => ({ name, label, value, type: "checkbox" });
  const heard = (names) => (names ? `${count(names.length, "receiver")}: ${listed(names)}` : "none found");
  const isFound = Object.keys(found).length > 0;
  ask({
    title: isFound ? "Receivers found" : "No receiver was found",
    text: !isFound && "The broker answered. Check that your receivers use the same one, or tick the kind that you have.",
    fields: [
      ...kinds.map(({ name, what, on }) => tick(name, [sentence(what).slice(0, -1), h("small", null, heard(found[name]))], on || name in found)),
      tick("discovery", "Show the tags in Home Assistant", discovery || !any),
    ],
    ok: "Listen",
    busy: "Starting…",
    async submit({ discovery, ...ticks }) {
      const chosen = Object.keys(ticks).filter((name) => ticks[name]);
      if (!chosen.length) throw new Error("Tick a kind of receiver");
      await send("receivers", { login, kinds: chosen, discovery }, {}, RESTART_MS);
      toast("Listening to the receivers");
      set(view, { step: "Receivers" });
    },
  });
}

function importSite() {
  chooseFile(".yaml,.yml", (file) => ask({
    title: `Import ${file.name}?`,
    text: "ESPresense-companion's config.yaml gives the floors, rooms, nodes and devices, and the broker if there is none yet."
      + (state.site.name ? " It takes the place of this site, and the surveyed points and walks are set aside." : ""),
    ok: "Import",
    busy: "Importing…",
    async submit() {
      const { notes } = await sendUndoably("import", file, "Imported the site", RESTART_MS);
      await until(() => view.link === "live", RESTART_MS);
      const isTraining = await post("train/start").then(() => true, () => false);
      set(view, { step: "Tags" });
      ask({
        title: "Imported",
        text: [isTraining ? "A model is being made from it." : "Next, train a model.", ...notes.map((text) => `• ${sentence(text)}`)].join("\n"),
        ok: "Close",
      });
    },
  }));
}
