// Times and days, in the browser's own time zone.

const FIRST_UNIX_S = 1e9; // a recording's own clock counts from some midnight, in no zone

const two = (number) => String(number).padStart(2, "0");

export function timeOfDay(time, { seconds = true } = {}) {
  const zone = time < FIRST_UNIX_S && { timeZone: "UTC", hourCycle: "h23" };
  return new Date(time * 1000).toLocaleTimeString(undefined, { timeStyle: seconds ? "medium" : "short", ...zone });
}

export const dateOf = (time) =>
  time >= FIRST_UNIX_S && new Date(time * 1000).toLocaleDateString(undefined, { dateStyle: "medium" });

/** Returns the time of day, preceded by its date if `withDate` is true. */
export function formatTime(time, withDate, options) {
  const date = withDate && time >= FIRST_UNIX_S
    && new Date(time * 1000).toLocaleDateString(undefined, { day: "numeric", month: "short" });
  return date ? `${date}, ${timeOfDay(time, options)}` : timeOfDay(time, options);
}

/** Returns `time` as the value of a time input, such as 14:05:09. */
export function formatTimeInput(time) {
  const date = new Date(time * 1000);
  return time < FIRST_UNIX_S ? date.toISOString().slice(11, 19) : date.toTimeString().slice(0, 8);
}

/** Returns the time that the time input's `value` denotes on the day of `referenceTime`. */
export function parseTimeInput(value, referenceTime) {
  const [hours, minutes, seconds = 0] = value.split(":").map(Number);
  const date = new Date(referenceTime * 1000);
  return date[referenceTime < FIRST_UNIX_S ? "setUTCHours" : "setHours"](hours, minutes, seconds, 0) / 1000;
}

/** As 4:07, or 1:00:00. */
export function elapsed(seconds) {
  const whole = Math.round(seconds);
  const [hours, minutes] = [Math.floor(whole / 3600), Math.floor(whole / 60) % 60];
  return `${hours ? `${hours}:${two(minutes)}` : minutes}:${two(whole % 60)}`;
}

export function spent(seconds) {
  if (seconds < 59.5) return `${Math.round(seconds)} s`;
  const minutes = Math.round(seconds / 60);
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${two(minutes % 60)} min`;
}

/** A day is written 2025-03-30, and can have 23 or 25 hours. */
export function dayOf(time) {
  const date = new Date(time * 1000);
  return `${date.getFullYear()}-${two(date.getMonth() + 1)}-${two(date.getDate())}`;
}

export function midnight(day, daysLater = 0) {
  const [year, month, date] = day.split("-").map(Number);
  return new Date(year, month - 1, date + daysLater).getTime() / 1000;
}
