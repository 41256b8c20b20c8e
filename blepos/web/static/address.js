// The tab and the floor are in the address, so that a reload keeps them and Back goes to the last tab, or closes a tag's card.

import { closeDialogs } from "./dialogs.js";
import { onChange, openTab, state, view } from "./state.js";

const inAddress = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

/** By tab: a function that returns further parameters, which are in the address while that tab is open. */
export const addressParameters = new Map();
export const initialAddress = inAddress();

let closingCard = false;

export const addressNamesTab = () => Boolean(inAddress().tab);

export function followAddress() {
  const read = () => {
    const { tab, floor, card } = inAddress();
    if (tab === "live") view.chosenTag = card ?? null;
    if (floor && (!state.mode || state.site.floors.some(({ name }) => name === floor))) view.floor = floor;
    if (tab) openTab(tab);
  };
  read();
  window.addEventListener("popstate", () => {
    if (closingCard) {
      closingCard = false;
      return write(); // the view is newer than this entry
    }
    closeDialogs();
    read();
  });
  onChange(write);
}

function write() {
  if (!state.mode || closingCard) return;
  const { tab, card: previousCard } = inAddress();
  const card = view.tab === "live" && view.chosenTag;
  const parameters = { tab: view.tab, ...(view.floor && { floor: view.floor }), ...(card && { card }), ...addressParameters.get(view.tab)?.() };
  const hash = `#${new URLSearchParams(parameters)}`;
  if (hash === location.hash) return;
  if (tab && tab !== view.tab) history.pushState(null, "", hash);
  else if (tab && card && !previousCard) history.pushState({ isCard: true }, "", hash);
  else if (card || !history.state?.isCard) history.replaceState(history.state, "", hash);
  else {
    history.replaceState(null, "", hash); // so that a redraw before `popstate` does not go back again
    closingCard = true;
    history.back();
  }
}
