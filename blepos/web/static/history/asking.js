// Questions to the history. Each is sent again only when it has changed, and one at a time.

import { post } from "../api.js";
import { changed, set } from "../state.js";

const RETRY_MS = 2000;
const REST_RATIO = 20; // a day of many tags takes a Pi seconds, and the positions need it too

const questions = new Map();
let round = 0;

/**
 * The latest answer on this `subject`, while a newer one may be on its way.
 * If only the `end` has moved, as today's does, it is asked again at leisure.
 */
export function asked(name, { start, end, tags = [], offset = 0 }, subject = "") {
  if (!questions.has(name)) questions.set(name, {});
  const question = questions.get(name);
  const key = JSON.stringify([start, tags, offset, subject, round]);
  const isDue = key !== question.key || (end !== question.end && performance.now() > question.restsUntil);
  if (isDue && !question.isBusy) send(name, question, { start, end, tags, offset }, key, subject);
  return question.subject === subject ? question.answer : undefined;
}

export const askAgain = () => (round += 1);
export const failure = () => [...questions.values()].find((question) => question.failure)?.failure;

async function send(name, question, body, key, subject) {
  const sentAt = performance.now();
  Object.assign(question, { key, end: body.end, isBusy: true });
  try {
    const answer = await (await post(`history/${name}`, body)).json();
    Object.assign(question, { answer, subject, failure: null });
  } catch (error) {
    question.failure = error.status && error.message; // the page itself tells of a lost connection
    setTimeout(() => set(question, { key: null, failure: null }), RETRY_MS);
  }
  question.isBusy = false;
  question.restsUntil = performance.now() + REST_RATIO * (performance.now() - sentAt);
  changed();
}
