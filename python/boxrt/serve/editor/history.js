// Undo and redo. Every change to `state.project` goes through `applyEdit`.

import { state, updateState } from "./state.js";

const MAX_UNDO_DEPTH = 500;

const takeSnapshot = ({ project, selectedId, frame } = state) => ({ project, selectedId, frame });

/** Apply `changes` to the project, together with view state such as `selectedId`. */
export function applyEdit(changes, { undoGroup = null, ...viewChanges } = {}) {
  const isSameGroup = undoGroup !== null && undoGroup === state.undoGroup;
  updateState({
    undoStack: isSameGroup
      ? state.undoStack
      : [...state.undoStack, takeSnapshot()].slice(-MAX_UNDO_DEPTH),
    redoStack: [],
    undoGroup,
    isPlaying: false,
    project: { ...state.project, ...changes },
    ...viewChanges,
  });
}

export function undo() {
  const { undoStack, redoStack } = state;
  updateState({
    ...undoStack.at(-1),
    undoStack: undoStack.slice(0, -1),
    redoStack: [...redoStack, takeSnapshot()],
    undoGroup: null,
  });
}

export function redo() {
  const { undoStack, redoStack } = state;
  updateState({
    ...redoStack.at(-1),
    undoStack: [...undoStack, takeSnapshot()],
    redoStack: redoStack.slice(0, -1),
    undoGroup: null,
  });
}

/** Revert an unfinished undo group, and clear the redo stack. */
export function discardUndoGroup(undoGroup) {
  if (state.undoGroup !== undoGroup) return;
  undo();
  updateState({ redoStack: [] });
}
