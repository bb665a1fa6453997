// Scene editing operations. Most apply to the selected track at the playhead.

import {
  centerBoxAt,
  getCenter,
  mapToRegion,
  resizeBox,
  roundCoordinates,
  translateBox,
} from "./geometry.js";
import { applyEdit } from "./history.js";
import {
  getBoxKeys,
  getKeyAt,
  retimeTrack,
  withKey,
  withKeyMoved,
  withoutKey,
} from "./keyframes.js";
import { showWarning } from "./notifications.js";
import { suggestPhrase } from "./prompt.js";
import { createTrack } from "./scene.js";
import { getBoxAt } from "./schedule.js";
import { getLastFrame, getSelectedTrack, getTrackName, state, updateState } from "./state.js";

const getFrameCount = () => state.project.numFrames;

export const getCurrentKey = () =>
  getSelectedTrack() && getKeyAt(getSelectedTrack(), state.frame, getFrameCount());

/** Whether the selected track has a box on another frame. A track needs at least one box. */
export function hasOtherBox() {
  return getBoxKeys(getSelectedTrack(), getFrameCount()).some(
    (key) => key.position !== state.frame,
  );
}

export function replaceTrack(track, viewChanges) {
  applyEdit(
    { tracks: state.project.tracks.map((old) => (old.id === track.id ? track : old)) },
    viewChanges,
  );
}

/** Returns the new track, or undefined if the model's `max_tracks` is reached. */
export function addTrack(box, undoGroup) {
  const { tracks } = state.project;
  if (tracks.length >= (state.model.max_tracks ?? Infinity)) {
    showWarning(`This model supports at most ${state.model.max_tracks} objects.`);
    return undefined;
  }
  // Setting an end box moves the playhead to the last frame, which is not a useful start frame.
  const frame = state.frame === getLastFrame() ? 0 : state.frame;
  const track = createTrack({
    phrase: suggestPhrase(),
    keys: [{ frame, xyxy: roundCoordinates(box) }],
  });
  applyEdit({ tracks: [...tracks, track] }, { undoGroup, frame, selectedId: track.id });
  return track;
}

export function addDefaultTrack() {
  const offsetY = (state.project.tracks.length % 3) * 0.32;
  addTrack(mapToRegion(state.schedule.crop, translateBox([0.05, 0.04, 0.33, 0.32], [0, offsetY])));
}

export function deleteTrack(id) {
  applyEdit(
    { tracks: state.project.tracks.filter((track) => track.id !== id) },
    { selectedId: null },
  );
}

/** Set the selected track's box on `frame`, adding a key if there is none. */
export function setBox(box, undoGroup, frame = state.frame) {
  replaceTrack(
    withKey(getSelectedTrack(), frame, getFrameCount(), { xyxy: roundCoordinates(box) }),
    { undoGroup, frame },
  );
}

export function nudgeBox(delta, { resize }) {
  const box = getBoxAt(getSelectedTrack(), state.frame);
  const undoGroup = `nudge ${state.selectedId} ${state.frame}`;
  setBox(resize ? resizeBox(box, "se", delta) : translateBox(box, delta), undoGroup);
}

/** Seek to the end box. A new one goes on the opposite side, so that both boxes are visible. */
export function setEndBox() {
  const track = getSelectedTrack();
  if (getKeyAt(track, getLastFrame(), getFrameCount())?.xyxy) {
    return updateState({ frame: getLastFrame() });
  }
  const box = getBoxAt(track, getLastFrame());
  const [left, , right] = mapToRegion(state.schedule.crop, [0.25, 0, 0.75, 1]);
  const [x, y] = getCenter(box);
  const endBox = centerBoxAt(box, [x > 0.5 ? left : right, y]);
  setBox(track.path ? box : endBox, null, getLastFrame());
}

export const addKey = () => setBox(getBoxAt(getSelectedTrack(), state.frame));

export function setKeyKind(kind) {
  const track = getSelectedTrack();
  const xyxy =
    kind === "free"
      ? null
      : (getCurrentKey()?.xyxy ?? roundCoordinates(getBoxAt(track, state.frame)));
  replaceTrack(
    withKey(track, state.frame, getFrameCount(), { xyxy, soft: kind === "soft" || undefined }),
  );
}

/** Move the key at the playhead to `frame`, unless that has a key or is out of range. */
export function moveKey(frame, undoGroup) {
  const track = getSelectedTrack();
  if (frame < 0 || frame > getLastFrame() || getKeyAt(track, frame, getFrameCount())) return;
  replaceTrack(withKeyMoved(track, state.frame, frame, getFrameCount()), { undoGroup, frame });
}

export function deleteKey() {
  if (hasOtherBox()) replaceTrack(withoutKey(getSelectedTrack(), state.frame, getFrameCount()));
  else deleteTrack(state.selectedId);
}

/** Set the selected track's path to `points`, and center its last box on the last point. */
export function setPath(points) {
  const track = getSelectedTrack();
  const keys = getBoxKeys(track, getFrameCount());
  const frame = keys.length > 1 ? keys.at(-1).position : getLastFrame();
  const xyxy = roundCoordinates(centerBoxAt(keys.at(-1).xyxy, points.at(-1)));
  const path = points.length > 1 ? points.slice(0, -1).map(roundCoordinates) : undefined;
  replaceTrack({ ...withKey(track, frame, getFrameCount(), { xyxy }), path }, { frame });
}

export const clearPath = () => replaceTrack({ ...getSelectedTrack(), path: undefined });

export function setFrameCount(numFrames) {
  const overfull = state.project.tracks.find((track) => track.keys.length > numFrames);
  if (overfull) {
    const name = getTrackName(overfull);
    showWarning(`“${name}” has ${overfull.keys.length} keys. Delete some to reduce Frames.`);
    return;
  }
  const tracks = state.project.tracks.map((track) =>
    retimeTrack(track, getFrameCount(), numFrames),
  );
  const atEnd = state.frame > 0 && state.frame === getLastFrame();
  const frame = atEnd ? numFrames - 1 : Math.min(state.frame, numFrames - 1);
  applyEdit({ tracks, numFrames }, { frame, notification: null });
}
