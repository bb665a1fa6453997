// The editor's state store. Views render from `state`, and only `updateState` changes it.

export const state = {
  model: null, // the server's entry in v1/models

  // The undoable state, which is immutable. Tracks have the scene file's format, in fractions of
  // the uncropped photo, plus a client-side `id`.
  project: { tracks: [], margin: undefined, photo: null, numFrames: 1 },
  undoStack: [],
  redoStack: [],
  undoGroup: null, // consecutive edits in the same group, such as a drag, are undone together
  file: { name: "scene.json", text: null }, // as last opened or saved

  selectedId: null, // the selected track's id
  frame: 0,
  isPlaying: false,
  tool: "select",
  isDragging: false,
  stroke: null, // the points of a path that is being drawn

  schedule: { crop: [0, 0, 1, 1], tracks: new Map() }, // see schedule.js
  scheduleError: null, // the server's error for the current scene

  settings: { prompt: null }, // by field name; a null prompt is derived from the phrases
  job: null,
  jobError: null, // the error of the last job
  results: [], // completed jobs
  result: null,
  overlay: true,
  notification: null,
};

const subscribers = [];
let isNotifyPending = false;

export function updateState(changes = {}) {
  Object.assign(state, changes);
  if (isNotifyPending) return;
  isNotifyPending = true;
  queueMicrotask(() => {
    isNotifyPending = false;
    for (const listener of subscribers) listener();
  });
}

/** Call `listener` now, and after every batch of updates. */
export function subscribe(listener) {
  subscribers.push(listener);
  listener();
}

/** Call `listener` now, and whenever a value returned by `select` changes identity. */
export function watch(select, listener) {
  let previousValues = null;
  subscribe(() => {
    const values = select();
    if (previousValues && values.every((value, index) => value === previousValues[index])) return;
    previousValues = values;
    listener();
  });
}

/** The state that both the stage and the timeline depend on. */
export const selectSceneState = () => [
  state.project,
  state.schedule,
  state.selectedId,
  state.frame,
  state.isPlaying,
];

export const getTrackById = (id) => state.project.tracks.find((track) => track.id === id);
export const getSelectedTrack = () => getTrackById(state.selectedId);
export const getLastFrame = () => state.project.numFrames - 1;

export const getTrackName = (track) =>
  track.phrase ?? `Object ${state.project.tracks.indexOf(track) + 1}`;
