// A list that shows its first rows, and a page more on each request.

import { changed } from "./state.js";
import { list, small } from "./widgets.js";

const pageCounts = new Map();

/** Returns the list `key` of `items`, each rendered by `renderRow`, in pages of `pageSize`. */
export function renderPagedList(key, items, renderRow, pageSize) {
  const pageCount = pageCounts.get(key) ?? 1;
  const hiddenCount = items.length - pageCount * pageSize;
  const showNextPage = () => {
    pageCounts.set(key, pageCount + 1);
    changed();
  };
  return [
    list(key, items.slice(0, pageCount * pageSize).map(renderRow)),
    hiddenCount > 0 && small(`Show ${Math.min(hiddenCount, pageSize)} more`, showNextPage),
  ];
}
