// The HTTP API client. All URLs are relative, so the page works under a path prefix.

import { getElement } from "./dom.js";

const API_KEY_STORAGE_KEY = "boxrt-api-key";
const STATUS_UNREACHABLE = 0;

export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }

  /** Whether the same request may succeed on retry. */
  get isTransient() {
    return [STATUS_UNREACHABLE, 502, 503, 504].includes(this.status);
  }
}

export const getModel = async () => (await requestJson("GET", "v1/models")).data[0];
export const validateScene = async (scene) =>
  (await sendRequest("POST", "v1/scenes", { scene })).text();
export const getSchedule = (fields) => requestJson("POST", "v1/schedules", fields);
export const createVideo = (fields) => requestJson("POST", "v1/videos", fields);
export const getVideo = (id) => requestJson("GET", `v1/videos/${id}`);
export const deleteVideo = (id) => sendRequest("DELETE", `v1/videos/${id}`);
export const getBoxes = (id) => requestJson("GET", `v1/videos/${id}/boxes`);
export const getContent = async (id) =>
  (await sendRequest("GET", `v1/videos/${id}/content`)).blob();

export const formatSize = ({ width, height }) => `${width}x${height}`;
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

const requestJson = async (...request) => (await sendRequest(...request)).json();

async function sendRequest(method, url, fields) {
  const apiKey = sessionStorage.getItem(API_KEY_STORAGE_KEY);
  const response = await fetch(url, {
    method,
    headers: apiKey ? { Authorization: `Bearer ${apiKey}` } : {},
    body: fields && createFormData(fields),
  }).catch(() => {
    throw new ApiError(STATUS_UNREACHABLE, "The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    // Another request may have prompted for the key while this one was in flight.
    if (apiKey === sessionStorage.getItem(API_KEY_STORAGE_KEY)) {
      sessionStorage.setItem(
        API_KEY_STORAGE_KEY,
        await promptForApiKey({ wasRejected: apiKey !== null }),
      );
    }
    return sendRequest(method, url, fields);
  }
  // A proxy's error page is not JSON.
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server returned status ${response.status}.`;
  throw new ApiError(response.status, message);
}

function createFormData(fields) {
  const form = new FormData();
  for (const [name, value] of Object.entries(fields)) {
    if (value !== null && value !== undefined) form.append(name, value);
  }
  return form;
}

let pendingApiKey = null;

/** Concurrent requests that receive a 401 share one dialog. */
function promptForApiKey({ wasRejected }) {
  pendingApiKey ??= new Promise((resolve) => {
    const dialog = getElement("key-dialog");
    const input = getElement("api-key");
    getElement("key-rejected").hidden = !wasRejected;
    input.value = "";
    dialog.returnValue = "";
    dialog.onclose = () => {
      // The editor cannot work without the key, so reopen the dialog after Escape.
      if (!dialog.returnValue) return dialog.showModal();
      pendingApiKey = null;
      resolve(input.value.trim());
    };
    dialog.showModal();
  });
  return pendingApiKey;
}
