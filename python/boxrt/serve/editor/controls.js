// Binds the commands to their buttons and keyboard shortcuts.

import { COMMANDS } from "./commands.js";
import { createElement, getElement } from "./dom.js";
import { nudgeBox } from "./edits.js";
import { getSelectedTrack, state, subscribe } from "./state.js";

const MODIFIER_LABEL = /Mac|iP/.test(navigator.platform) ? "⌘" : "Ctrl";
const ARROW_DIRECTIONS = {
  ArrowLeft: [-1, 0],
  ArrowRight: [1, 0],
  ArrowUp: [0, -1],
  ArrowDown: [0, 1],
};
const FIELD_SELECTOR = "input, textarea, select";
const TEXT_FIELD_SELECTOR = "input:not([type=range], [type=color]), textarea";
const NUDGE_DISTANCE = 0.01; // fraction of the image
const ARROW_HELP = [
  { label: "Move the box", keys: ["arrows"] },
  { label: "Resize the box", keys: ["shift+arrows"] },
];

const isEnabled = (command) => !command.enabled || Boolean(command.enabled());

export function mountControls() {
  for (const button of document.querySelectorAll("[data-command]")) {
    bindButton(button, COMMANDS[button.dataset.command]);
  }
  addEventListener("keydown", handleKeyDown);
  const helpEntries = [...Object.values(COMMANDS), ...ARROW_HELP].filter((command) => command.keys);
  getElement("shortcuts").append(...helpEntries.map(createHelpRow));
}

function bindButton(button, command) {
  const { label, keys, run, pressed } = command;
  button.title = keys ? `${label} (${formatShortcut(keys[0]).join(" ")})` : label;
  if (!button.textContent.trim()) button.ariaLabel = label;
  button.addEventListener("click", (event) => {
    // Remove focus after a pointer click, so that Space starts the preview instead of clicking.
    if (event.detail > 0) button.blur();
    run();
  });
  subscribe(() => {
    button.disabled = !isEnabled(command);
    if (pressed) button.ariaPressed = pressed();
  });
}

function handleKeyDown(event) {
  const { target } = event;
  if (event.defaultPrevented || state.isDragging || document.querySelector("dialog[open]")) return;
  const shortcut = getShortcut(event);
  // Text fields have native undo; other fields consume only keys without a modifier.
  const isTyping = target.matches(
    shortcut.startsWith("mod+") ? TEXT_FIELD_SELECTOR : FIELD_SELECTOR,
  );
  if (shortcut === "space" && target.matches("button, summary")) return;

  const command = Object.values(COMMANDS).find(({ keys }) => keys?.includes(shortcut));
  if (command && (!isTyping || command.allowedInTextField)) {
    event.preventDefault();
    // Blurring the field commits its value.
    if (isTyping) target.blur();
    if (isEnabled(command)) command.run();
  } else if (isTyping) {
    if (shortcut === "escape") target.blur();
  } else if (shortcut.startsWith("arrow") && getSelectedTrack()) {
    event.preventDefault();
    const delta = ARROW_DIRECTIONS[event.key].map((direction) => direction * NUDGE_DISTANCE);
    nudgeBox(delta, { resize: event.shiftKey });
  }
}

/** Shift and Alt are mostly ignored, because some keyboard layouts need them for "?" or "[". */
function getShortcut({ key = "", ctrlKey, metaKey, shiftKey, altKey }) {
  const name = key === " " ? "space" : key.toLowerCase();
  if ((ctrlKey || metaKey) && !altKey) return `mod+${shiftKey ? "shift+" : ""}${name}`;
  return altKey && /^\w/.test(name) ? `alt+${name}` : name;
}

function formatShortcut(shortcut) {
  const capitalize = (name) => name[0].toUpperCase() + name.slice(1);
  return shortcut.split("+").map((name) => (name === "mod" ? MODIFIER_LABEL : capitalize(name)));
}

function createHelpRow({ label, keys }) {
  const keyElements = formatShortcut(keys[0]).map((name) => createElement("kbd", {}, name));
  return createElement(
    "div",
    {},
    createElement("dt", {}, label),
    createElement("dd", {}, keyElements),
  );
}
