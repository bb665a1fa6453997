// Toast notifications and error message formatting.

import { getElement } from "./dom.js";
import { state, updateState, watch } from "./state.js";

const INFO_DURATION_MS = 5000;

export function showInfo(text) {
  const notification = { text, kind: "info" };
  updateState({ notification });
  setTimeout(
    () => state.notification === notification && updateState({ notification: null }),
    INFO_DURATION_MS,
  );
}

/** A warning stays until it is dismissed or replaced. */
export const showWarning = (text) => updateState({ notification: { text, kind: "warning" } });

/** Replace each `tracks[i]` in a server error with the track's display name. */
export function formatError({ message }, tracks = []) {
  const text = message.replace(/(?:scene: )?tracks\[(\d+)\]/g, (_, index) => {
    const phrase = tracks[index]?.phrase;
    return phrase ? `“${phrase}”` : `Object ${Number(index) + 1}`;
  });
  return text.charAt(0).toUpperCase() + text.slice(1);
}

export function mountNotifications() {
  getElement("dismiss").addEventListener("click", () => updateState({ notification: null }));
  watch(
    () => [state.notification],
    () => {
      getElement("notification").hidden = !state.notification;
      getElement("notification").dataset.kind = state.notification?.kind ?? "";
      getElement("notification-text").textContent = state.notification?.text ?? "";
    },
  );
}
