// Numbers and messages as people read them.

export const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
export const metres = (value) => `${value.toFixed(1)} m`;
export const percent = (share) => `${Math.round(share * 100)}%`;
export const dbm = (level) => `${level}\u00a0dBm`.replace("-", "−");
export const spot = ([x, y]) => `${x.toFixed(1)}, ${y.toFixed(1)} m`.replaceAll("-", "−");
export const joined = (...parts) => parts.filter(Boolean).join(" · ");
export const byName = new Intl.Collator(undefined, { numeric: true }).compare;

/** For a search, which minds neither case, nor accents, nor how an address is punctuated. */
export const plain = (text) => text.normalize("NFKD").replace(/[\p{M}\s:_-]/gu, "").toLowerCase();

/** Long names mostly differ at the end, so it is the middle that goes. */
export function shortened(text, most = 24) {
  const letters = [...text];
  return letters.length > most ? [...letters.slice(0, most / 2 - 1), "…", ...letters.slice(-most / 2)].join("") : text;
}

export const listed = (names, most = 3) =>
  names.slice(0, most).join(", ") + (names.length > most ? ` and ${names.length - most} more` : "");

export function moment(time, ageS) {
  if (ageS < 3600) return `${duration(Math.max(ageS, 0))} ago`;
  const day = ageS > 12 * 3600 && { day: "numeric", month: "short" };
  return `at ${new Date(time * 1000).toLocaleString([], { ...day, hour: "2-digit", minute: "2-digit" })}`;
}

export function duration(seconds) {
  if (seconds < 90) return `${Math.round(seconds)} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

export const withoutOptions = (text) => text.replace(/ \(--[^)]*\)/g, "").replaceAll("`", "");

/** The daemon's messages are written for a terminal. A file's name keeps its case, and an option in parentheses is left out. */
export function sentence(text) {
  return text && withoutOptions(text).replace(/^[a-z](?=[a-z]* )/, (first) => first.toUpperCase()).replace(/([^.?])$/, "$1.");
}
