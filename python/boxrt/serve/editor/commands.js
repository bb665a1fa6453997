// The actions that have a button or a shortcut. controls.js binds them and builds the help dialog.
//
// `keys` are `KeyboardEvent.key` in lowercase, with optional "mod+" (Ctrl or Command) and "shift+".

import { getElement } from "./dom.js";
import * as edits from "./edits.js";
import { saveScene } from "./files.js";
import { cancelJob, generate } from "./generation.js";
import { applyEdit, redo, undo } from "./history.js";
import { getKeyKind } from "./keyframes.js";
import * as player from "./player.js";
import { getLastFrame, getSelectedTrack, state, updateState } from "./state.js";
import { seek, seekKey } from "./timeline.js";

const createToolCommand = (name, label, key) => ({
  label,
  keys: [key],
  run: () => updateState({ tool: name }),
  pressed: () => state.tool === name,
});

const createKeyKindCommand = (kind, label, enabled = getSelectedTrack) => ({
  label,
  keys: [kind[0]],
  run: () => edits.setKeyKind(kind),
  enabled,
  pressed: () => Boolean(edits.getCurrentKey()) && getKeyKind(edits.getCurrentKey()) === kind,
});

const createResultCommand = (label, delta) => ({
  label,
  run: () => updateState({ result: player.getAdjacentResult(delta) }),
  enabled: () => player.getAdjacentResult(delta),
});

export const COMMANDS = {
  select: createToolCommand("select", "Select", "v"),
  box: createToolCommand("box", "Draw a box", "b"),
  path: {
    ...createToolCommand("path", "Draw a path", "p"),
    enabled: () => state.project.tracks.length > 0,
  },
  addObject: { label: "Add an object", keys: ["n"], run: edits.addDefaultTrack },
  endBox: {
    label: "Set the end box",
    keys: ["e"],
    run: edits.setEndBox,
    enabled: getSelectedTrack,
  },
  clearPath: {
    label: "Remove the path",
    run: edits.clearPath,
    enabled: () => getSelectedTrack()?.path,
  },
  deselect: {
    label: "Deselect",
    keys: ["escape"],
    run: () => updateState(state.tool === "select" ? { selectedId: null } : { tool: "select" }),
  },

  addKey: {
    label: "Add a key",
    keys: ["k"],
    run: edits.addKey,
    enabled: () => getSelectedTrack() && !edits.getCurrentKey(),
  },
  deleteKey: {
    label: "Delete the key",
    keys: ["delete", "backspace"],
    run: edits.deleteKey,
    enabled: edits.getCurrentKey,
  },
  hard: createKeyKindCommand("hard", "Hard: the object fills the box"),
  soft: createKeyKindCommand("soft", "Soft: it stays inside the box"),
  free: createKeyKindCommand(
    "free",
    "Free: it may go anywhere",
    () => getSelectedTrack() && !getSelectedTrack().path && edits.hasOtherBox(),
  ),
  keyEarlier: {
    label: "Move the key earlier",
    keys: ["<"],
    run: () => edits.moveKey(state.frame - 1),
    enabled: edits.getCurrentKey,
  },
  keyLater: {
    label: "Move the key later",
    keys: [">"],
    run: () => edits.moveKey(state.frame + 1),
    enabled: edits.getCurrentKey,
  },

  play: {
    label: "Preview the motion",
    keys: ["space"],
    run: () => updateState({ isPlaying: !state.isPlaying }),
    pressed: () => state.isPlaying,
  },
  first: { label: "First frame", keys: ["home"], run: () => seek(0) },
  last: { label: "Last frame", keys: ["end"], run: () => seek(getLastFrame()) },
  back: { label: "Previous frame", keys: [","], run: () => seek(state.frame - 1) },
  forward: { label: "Next frame", keys: ["."], run: () => seek(state.frame + 1) },
  previousKey: {
    label: "Previous key",
    keys: ["["],
    run: () => seekKey(-1),
    enabled: getSelectedTrack,
  },
  nextKey: { label: "Next key", keys: ["]"], run: () => seekKey(1), enabled: getSelectedTrack },

  undo: { label: "Undo", keys: ["mod+z"], run: undo, enabled: () => state.undoStack.length > 0 },
  redo: {
    label: "Redo",
    keys: ["mod+shift+z", "mod+y"],
    run: redo,
    enabled: () => state.redoStack.length > 0,
  },
  open: {
    label: "Open a scene",
    keys: ["mod+o"],
    allowedInTextField: true,
    run: () => getElement("scene-picker").click(),
  },
  save: { label: "Save the scene", keys: ["mod+s"], allowedInTextField: true, run: saveScene },
  pickPhoto: { label: "Choose a photo", run: () => getElement("photo-picker").click() },
  removePhoto: { label: "Remove the photo", run: () => applyEdit({ photo: null }) },
  help: { label: "Keyboard shortcuts", keys: ["?"], run: () => getElement("help").showModal() },

  generate: {
    label: "Generate",
    keys: ["mod+enter"],
    allowedInTextField: true,
    run: generate,
    enabled: () => !state.job,
  },
  cancel: { label: "Cancel", run: cancelJob, enabled: () => state.job },
  playback: { label: "Play the video", run: player.toggleVideo, pressed: player.isVideoPlaying },
  overlay: {
    label: "Show boxes on the video",
    keys: ["o"],
    run: () => updateState({ overlay: !state.overlay }),
    pressed: () => state.overlay,
  },
  fullscreen: {
    label: "Full screen",
    run: player.toggleFullscreen,
    enabled: () => document.fullscreenEnabled,
  },
  reuseSeed: { label: "Reuse this seed", run: player.toggleSeed, pressed: player.isSeedLocked },
  download: { label: "Download the video", run: player.downloadVideo },
  previousResult: createResultCommand("Earlier video", -1),
  nextResult: createResultCommand("Later video", 1),
};
