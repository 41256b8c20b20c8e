// Three dialogs that add a phone or a watch: choose the device, identify it, and wait until it is received.

import { ask } from "../dialogs.js";
import { h } from "../dom.js";
import { save } from "../edits.js";
import { createOwnerFields, resolveOwner } from "../people/owner.js";
import { anchorLabel, state } from "../state.js";
import { badge, bar, list, row, strength } from "../widgets.js";
import { DEVICE_LABELS, getInstructions, listHints, RECEIVER_LABELS } from "./instructions.js";

const MAX_SUGGESTIONS = 4;

/** By identifier type: the dialog's `field`, and the `pattern` of the nearby ids that are suggested for it. */
const IDENTIFIERS = {
  irk: { field: { name: "irk", label: "Its key (IRK), which is never shown again", type: "password" }, pattern: /^irk:/ },
  beacon: { field: { name: "id", label: "Its iBeacon id", placeholder: "uuid_major_minor" }, pattern: /^iBeacon:/ },
  enrolled: { field: { name: "id", label: "Its id in ESPresense" }, pattern: /^(?![0-9a-f]{12}$|iBeacon:)/ },
  address: { field: { name: "id", label: "Its Bluetooth address", placeholder: "fe:d7:ce:a7:5c:be" }, pattern: /^[0-9a-f]{12}$/ },
};

export function openPhoneGuide() {
  const receivers = listReceiverTypes();
  ask({
    title: "Add a phone or a watch",
    text: "It changes its address every few minutes, so blepos needs another way to recognise it.",
    fields: [
      { name: "device", label: "What is it?", type: "radio", options: Object.entries(DEVICE_LABELS) },
      receivers.length > 1
        && { name: "receiver", label: "Which receivers do you have?", type: "radio", value: receivers[0][0], options: receivers },
    ].filter(Boolean),
    ok: "Next",
    submit: ({ device, receiver = receivers[0][0] }) => askForIdentifier(device, receiver),
  });
}

/** Returns the [type, label] pairs of the receivers in use, or of all types if none is known to be. */
function listReceiverTypes() {
  const enabled = new Set(state.inputs.kinds.filter(({ on }) => on).map(({ name }) => name));
  if (enabled.has("openmqttgateway")) enabled.add("theengs");
  if (state.ports.length) enabled.add("serial");
  return Object.entries(RECEIVER_LABELS).filter(([type]) => enabled.has(type) || !enabled.size);
}

/** Opens the instructions and the form. `savedTag` is the tag of an earlier attempt, which is updated. */
function askForIdentifier(device, receiver, savedTag) {
  const { steps, alternative, identifier } = getInstructions(device, receiver);
  ask({
    title: `Add an ${DEVICE_LABELS[device]}`,
    content: () => [
      h("ol.steps", null, steps.map((step) => h("li", null, step))),
      alternative && h("small", null, alternative),
    ],
    fields: () => [
      ...createIdentifierFields(identifier),
      { name: "name", label: "Name", value: savedTag?.name, placeholder: device === "watch" ? "my watch" : "my phone", required: true },
      ...createOwnerFields(savedTag?.owner),
    ],
    ok: "Add",
    async submit(values) {
      const tag = resolveOwner(values);
      if (!tag.id && !tag.irk) throw new Error(identifier === "irk" ? "Give its key" : "Give its id");
      await save("config", { edit: "tag", was: savedTag?.name, ...tag }, `Added ${tag.name}`);
      waitForReception(device, receiver, { name: tag.name, owner: tag.owner });
    },
  });
}

function createIdentifierFields(identifier) {
  const { field, pattern } = IDENTIFIERS[identifier];
  const nearbyIds = state.heard.filter(({ listed, tag }) => !listed && pattern.test(tag)).map(({ tag }) => tag);
  // The feed's order follows the RSSI, so sorting keeps the buttons from swapping.
  const suggestions = nearbyIds.slice(0, MAX_SUGGESTIONS).sort();
  if (field.name === "id") return [{ ...field, suggestions }];
  return [field, ...(suggestions.length ? [{ name: "id", label: "Or a device whose key the receivers have already", suggestions }] : [])];
}

function waitForReception(device, receiver, tag) {
  const findReception = () => state.heard.find((nearby) => nearby.listed && nearby.tag === tag.name);
  ask({
    title: tag.name,
    content: () => h("div.reception", { role: "status" }, renderReception(findReception(), listHints(device, receiver))),
    other: () => !findReception() && { label: "Enter it again", act: () => askForIdentifier(device, receiver, tag) },
    ok: "Close",
  });
}

function renderReception(reception, hints) {
  if (!reception) {
    return [
      h("b", null, "Waiting for a receiver to pick it up…"),
      bar(null, "Waiting"),
      h("ul.steps", null, hints.map((hint) => h("li", null, hint))),
    ];
  }
  return list("reception", [row({
    title: "It is being received",
    detail: `Nearest to ${anchorLabel(reception.anchor)}`,
    badge: badge("check", "good"),
    end: strength(reception),
  })]);
}
