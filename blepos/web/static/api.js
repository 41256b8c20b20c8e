// Requests to the daemon. The token travels in a header, so no URL holds it.

import { Cancelled } from "./dialogs.js";

const TOKEN = "blepos-token";
const PATIENCE_MS = 60_000;

export const hasToken = () => Boolean(localStorage.getItem(TOKEN));

export function setToken(token) {
  localStorage.setItem(TOKEN, token);
}

/** From a link such as http://raspberrypi.local:8080/#token=… */
export function takeTokenFromLink() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) {
    setToken(token);
    history.replaceState(null, "", location.pathname);
  }
}

export async function request(path, options) {
  const token = localStorage.getItem(TOKEN)?.replace(/[^!-~]/g, "");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(`api/${path}`, { ...options, headers }).catch(({ name }) => {
    if (name === "AbortError") throw new Cancelled("The service cannot be reached");
    throw new Error(name === "TimeoutError"
      ? "The service does not answer, and may or may not have done that; check the network"
      : "The service cannot be reached; check the network");
  });
  if (response.ok) return response;
  const { error, code } = await response.json().catch(() => ({ error: response.statusText }));
  throw Object.assign(new Error(error), { status: response.status, code });
}

export const post = (path, body = {}, patienceMs = PATIENCE_MS) =>
  request(path, { method: "POST", body: body instanceof Blob ? body : JSON.stringify(body), signal: AbortSignal.timeout(patienceMs) });
