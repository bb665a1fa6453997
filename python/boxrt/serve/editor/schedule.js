// Keeps `state.schedule` in sync with the project. The server interpolates and crops.

import { ApiError, formatSize, getSchedule, sleep } from "./api.js";
import { rgbToHex } from "./dom.js";
import { mapToRegion } from "./geometry.js";
import { getBoxKeys, getKeyAt } from "./keyframes.js";
import { formatError } from "./notifications.js";
import { serializeScene } from "./scene.js";
import { state, updateState, watch } from "./state.js";

const RETRY_DELAY_MS = 1000;
const PLACEHOLDER_COLOR = [0.6, 0.6, 0.6];

let isStale = false;
let isRefreshing = false;

export function mountSchedule() {
  watch(() => [state.project, state.settings.width, state.settings.height], refreshSchedule);
}

/** Per frame, `modelBoxes` has the widened box and `objectBoxes` the exact one, or null. */
export function getTrackSchedule(track) {
  return {
    color: PLACEHOLDER_COLOR,
    modelBoxes: [],
    objectBoxes: [],
    ...state.schedule.tracks.get(track.id),
  };
}

export const getTrackColor = (track) => rgbToHex(track.color ?? getTrackSchedule(track).color);

/** The initial box for a new key on `frame`. An unconstrained object uses its previous box. */
export function getBoxAt(track, frame) {
  const frameCount = state.project.numFrames;
  const keys = getBoxKeys(track, frameCount);
  const nearest = keys.findLast((key) => key.position < frame) ?? keys[0];
  return (
    getKeyAt(track, frame, frameCount)?.xyxy ??
    getTrackSchedule(track).objectBoxes[frame] ??
    nearest.xyxy
  );
}

/** One request at a time, so responses stay in order and a drag cannot overload the server. */
async function refreshSchedule() {
  isStale = true;
  if (isRefreshing) return;
  isRefreshing = true;
  while (isStale) {
    isStale = false;
    await updateSchedule(state.project);
  }
  isRefreshing = false;
}

async function updateSchedule(project) {
  try {
    setSchedule(await fetchSchedule(project), null);
  } catch (error) {
    if (!(error instanceof ApiError)) throw error;
    // An invalid track must not clear the crop, its own color, or the unchanged tracks.
    const { crop } = await fetchSchedule({ ...project, tracks: [] }).catch(() => state.schedule);
    const retainValid = (old) => (project.tracks.includes(old.track) ? old : { color: old.color });
    const tracks = new Map([...state.schedule.tracks].map(([id, old]) => [id, retainValid(old)]));
    setSchedule({ crop, tracks }, formatError(error, project.tracks));
    if (error.isTransient) {
      await sleep(RETRY_DELAY_MS);
      isStale = true;
    }
  }
}

/** Also clears `jobError` if it duplicates a `scheduleError` that no longer applies. */
function setSchedule(schedule, scheduleError) {
  const isResolved =
    state.jobError === state.scheduleError && scheduleError !== state.scheduleError;
  updateState({ schedule, scheduleError, jobError: isResolved ? null : state.jobError });
}

async function fetchSchedule(project) {
  const { crop, colors, frames, objects } = await getSchedule({
    scene: serializeScene(project),
    size: formatSize(state.settings),
    num_frames: project.numFrames,
    image_size: project.photo && formatSize(project.photo),
  });
  const extractTrack = (index) => ({
    track: project.tracks[index],
    color: colors[index],
    modelBoxes: frames.map((row) => row[index] && mapToRegion(crop, row[index].xyxy)),
    objectBoxes: objects.map((row) => row[index] && mapToRegion(crop, row[index])),
  });
  return {
    crop,
    tracks: new Map(project.tracks.map((track, index) => [track.id, extractTrack(index)])),
  };
}
