// Questions in a dialog, and news in a toast.

import { byId, h, patch } from "./dom.js";
import { keepShield } from "./shield.js";
import { onChange, state } from "./state.js";
import { sentence } from "./words.js";

const TOAST_MS = 6000;
let toastTimer;

/** The user has called it off, and needs no word of that. */
export class Cancelled extends Error {}

export const clearToast = () => patch(byId("toast"));

export function toast(text, { undo, failure } = {}) {
  const onclick = () => {
    clearToast();
    if (undo) attempt(undo);
  };
  patch(byId("toast"),
    h("span", { class: failure && "failure" }, text),
    (undo || failure) && h("button", { onclick }, undo ? "Undo" : "Close"));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(clearToast, failure ? 2 * TOAST_MS : TOAST_MS);
}

export function fail(error) {
  if (!(error instanceof Cancelled)) toast(sentence(error.message), { failure: true });
}

export async function attempt(act) {
  try {
    await act();
  } catch (error) {
    fail(error);
  }
}

const dialogs = () => [...document.querySelectorAll("dialog[open]")];

export const closeDialogs = () => dialogs().forEach((dialog) => dialog.close());

/** Of the files. A dialog shows them as they were when it opened. */
export const seenVersions = () => dialogs()[0]?.versions ?? state.versions;

/**
 * It stays open, with the reason, for as long as `submit(values, cancelling)` fails; Cancel aborts
 * that controller. `remove` adds a red button, and `other` one with a `label` that leads elsewhere.
 * `content()` gives elements for above the fields. It follows the state, as `fields` and `other` do if they are functions.
 */
export function ask({ title, text, content, fields = [], ok = "Save", busy = ok, submit, remove, other }) {
  const dialog = Object.assign(document.createElement("dialog"), { versions: state.versions });
  const form = document.body.appendChild(dialog).appendChild(document.createElement("form"));
  const cancelling = new AbortController();
  const close = () => {
    dialog.close();
    keepShield();
  };
  const finish = async (act) => {
    if (dialog.busy) return;
    dialog.busy = true;
    draw("");
    try {
      await act();
      close();
    } catch (error) {
      dialog.versions = state.versions; // having been told, the user may insist
      dialog.busy = false;
      draw(error instanceof Cancelled ? "" : sentence(error.message));
    }
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    const inputs = [...form.querySelectorAll("input:not([type=radio]), input:checked, select")];
    for (const input of inputs) if (!input.matches("[verbatim], [type=radio]")) input.value = input.value.trim(); // spaces alone are no answer
    if (!form.reportValidity()) return;
    finish(() => submit(Object.fromEntries(inputs.map((input) => [input.name, valueOf(input)])), cancelling));
  };
  const action = (look, label, onclick) => h("button.button", { class: look, type: "button", onclick }, label);
  const evaluate = (option) => (typeof option === "function" ? option() : option);
  const draw = (failure) => {
    const [currentFields, currentOther, disabled] = [evaluate(fields), evaluate(other), Boolean(dialog.busy)];
    dialog.failure = failure;
    patch(form,
      h("h2", { tabindex: -1, autofocus: Boolean(content) }, title), // a focused field would scroll the content away
      h("p.muted", null, text),
      content?.(),
      currentFields.length > 0 && h("div.fields", { key: "fields" }, currentFields.map(field)),
      currentOther && action("small", currentOther.label, () => finish(currentOther.act)),
      h("p.bad", { role: "alert" }, failure),
      h("div.actions", { key: "actions" },
        remove && action("bad", "Remove", () => finish(remove)),
        submit && action(null, "Cancel", close),
        submit ? h("button.button.primary", { disabled }, disabled ? busy : ok) : action("primary", ok, close)));
  };
  draw("");
  if (content) onChange(() => draw(dialog.failure), { signal: cancelling.signal });
  dialog.setAttribute("aria-label", title);
  dialog.onclose = () => {
    cancelling.abort();
    keepShield();
    dialog.remove();
  };
  dialog.showModal();
  keepShield();
  return dialog;
}

function field({ label, short, value, options, suggestions, class: look, ...properties }) {
  if (properties.type === "checkbox") {
    return h("label.check", null, h("input", { ...properties, checked: value }), h("span", null, label));
  }
  if (properties.type === "radio") {
    return h("fieldset.choices", { key: properties.name }, h("legend", null, label), options.map(([option, text]) =>
      h("label", { key: option }, h("input", { ...properties, value: option, checked: option === value, required: true }), text)));
  }
  const usual = { autocomplete: "off", autocapitalize: "off", step: properties.type === "number" && "any" };
  return h(short ? "label.field.short" : "label.field", { key: properties.name, class: look }, h("span", null, label), options
    ? h("select", properties, options.map((option) => h("option", null, option)))
    : h("input", { ...usual, ...properties, value }),
  suggestions?.map((text) => h("button.button.small.suggestion", {
    key: text,
    type: "button",
    onclick: ({ currentTarget }) => (currentTarget.form.elements[properties.name].value = text),
  }, text.replace(/^\/.*\//, ""))));
}

export function chooseFile(accept, take) {
  const input = Object.assign(byId("file"), { accept, value: "" });
  input.onchange = () => attempt(() => {
    clearToast(); // of a file that was refused
    return take(input.files[0]);
  });
  input.click();
}

function valueOf(input) {
  if (input.type === "checkbox") return input.checked;
  if (input.value === "") return null;
  return input.type === "number" ? input.valueAsNumber : input.value;
}
