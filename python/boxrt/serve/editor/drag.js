// Pointer drag handling. Each drag is one undo group, and Escape reverts it.

import { discardUndoGroup } from "./history.js";
import { state, updateState } from "./state.js";

const DRAG_THRESHOLD = 3; // pixels

/** Call `onStart` on each pointerdown. It may return `move`, `drop` and `click` handlers. */
export function onDrag(element, onStart) {
  element.addEventListener("pointerdown", (downEvent) => {
    if (downEvent.button !== 0 || state.isDragging) return;
    // Commit the focused field before the selection or the playhead changes.
    document.activeElement.blur();
    const undoGroup = Symbol("drag");
    updateState({ isDragging: true, isPlaying: false });
    trackPointer(element, downEvent, undoGroup, onStart(downEvent, undoGroup) ?? {});
  });
}

function trackPointer(element, downEvent, undoGroup, { move, drop, click }) {
  const controller = new AbortController();
  const { signal } = controller;
  let moved = false;

  const listen = (type, handler) => {
    const listener = (event) => event.pointerId === downEvent.pointerId && handler(event);
    element.addEventListener(type, listener, { signal });
  };
  const finish = (callback) => {
    controller.abort();
    callback?.();
    updateState({ isDragging: false, stroke: null });
  };
  const cancel = () => finish(() => discardUndoGroup(undoGroup));

  // Capture on `element`, because the event target is replaced by rendering during the drag.
  element.setPointerCapture(downEvent.pointerId);
  listen("pointermove", (event) => {
    const distance = Math.hypot(
      event.clientX - downEvent.clientX,
      event.clientY - downEvent.clientY,
    );
    moved ||= distance > DRAG_THRESHOLD;
    if (moved) move?.(event);
  });
  listen("pointerup", () => finish(moved ? drop : click));
  listen("pointercancel", cancel);
  addEventListener("keydown", (event) => event.key === "Escape" && cancel(), { signal });
}
