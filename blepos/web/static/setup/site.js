// The site's name and its floors.

import { ask } from "../dialogs.js";
import { differing, save } from "../edits.js";
import { hasFloors, set, state, view } from "../state.js";
import { badge, heading, list, quiet, row } from "../widgets.js";
import { metres } from "../words.js";
import { backupRows } from "./backup.js";
import { importRow } from "./receivers.js";

const STOREY_M = 3;

export function siteRows() {
  const floorRow = (floor) => row({
    key: `floor ${floor.name}`,
    title: floor.name,
    detail: `Floor at ${metres(floor.z)}`,
    badge: badge("floor", "accent"),
    chosen: floor.name === view.floor,
    act: () => set(view, { floor: floor.name }),
    after: [quiet("edit", `Edit ${floor.name}`, () => editFloor(floor)), quiet("remove", `Remove ${floor.name}`, () => removeFloor(floor))],
  });
  return [
    heading("Site"),
    list("site", [
      row({ key: "name", title: state.site.name || "Name the site", badge: badge("edit", "muted"), act: rename }),
      ...(hasFloors() ? state.site.floors.map(floorRow) : []),
      row({ title: "Add a floor", badge: badge("plus", "muted"), act: addFloor }),
      importRow(),
    ]),
    backupRows(),
  ];
}

function rename() {
  ask({
    title: "Name the site",
    fields: [{ name: "name", label: "Name", value: state.site.name, required: true }],
    submit: ({ name }) => save("site", { edit: "name", name }, "Named the site"),
  });
}

const floorFields = (label, name, z) => [
  { name: "name", label, value: name, short: true, required: true, autofocus: true },
  { name: "z", label: "Its height, m", value: z, type: "number", min: -10_000, max: 10_000, short: true, required: true },
];

function addFloor() {
  const first = { name: "first", label: "Name of the present floor", value: "ground", required: true };
  ask({
    title: "Add a floor",
    text: state.model && "Tags are placed on it once it has receivers and you have trained again.",
    fields: [...(hasFloors() ? [] : [first]), ...floorFields("New floor", null, state.site.floors.at(-1).z + STOREY_M)],
    ok: "Add",
    submit: (floor) => save("site", { edit: "floor", ...floor }, `Added ${floor.name}`),
  });
}

function editFloor(floor) {
  ask({
    title: `Floor ${floor.name}`,
    fields: floorFields("Name", floor.name, floor.z),
    async submit({ name, z }) {
      const wasInView = view.floor === floor.name;
      await save("site", { edit: "floor", was: floor.name, name, ...differing({ z }, floor) }, `Changed ${name}`);
      if (wasInView && state.site.floors.some((each) => each.name === name)) set(view, { floor: name });
    },
  });
}

function removeFloor({ name, plan }) {
  const isSurveyed = state.survey.entries.some(({ floor }) => floor === name);
  ask({
    title: `Remove ${name}?`,
    text: [plan && "Its plan goes with it.", isSurveyed && "Its survey is set aside.", "Undo brings all of it back."].filter(Boolean).join(" "),
    ok: "Remove",
    submit: () => save("site", { edit: "remove_floor", name }, `Removed ${name}`),
  });
}
