// The list of answers and corrections, each of which can be removed.

import { post } from "../api.js";
import { toast } from "../dialogs.js";
import { renderPagedList } from "../paged-list.js";
import { state } from "../state.js";
import { surveySteps } from "../survey/entries.js";
import { badge, heading, quiet, row } from "../widgets.js";
import { joined, moment } from "../words.js";

const KIND_LABELS = { answer: "Answer", correction: "Correction" };
const PAGE_SIZE = 10;

const formatTitle = ({ kind, zone }) => `${KIND_LABELS[kind]}: ${zone ?? "not sure"}`;

export function renderLabelList() {
  const { labels } = state;
  return labels.length > 0 && [heading("Answers and corrections", labels.length), renderPagedList("labels", labels, renderLabelRow, PAGE_SIZE)];
}

function renderLabelRow(label) {
  return row({
    key: label.number,
    title: formatTitle(label),
    detail: joined(label.tag, moment(label.to, state.now - label.to)),
    badge: badge(label.kind === "answer" ? "question" : "edit", label.zone ? "good" : "muted"),
    after: quiet("remove", `Remove number ${label.number}`, () => removeLabel(label)),
  });
}

async function removeLabel(label) {
  await post("labels/remove", { number: label.number });
  const news = `Removed ${formatTitle(label)}`;
  surveySteps.add({ numbers: [label.number], from: "survey", to: "undone", news });
  toast(news, { undo: surveySteps.undo });
}
