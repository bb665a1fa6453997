// Keyframe operations. A key's `frame` may be negative; its position is the absolute frame index.

const getPosition = (key, frameCount) => (key.frame < 0 ? key.frame + frameCount : key.frame);

export const getKeyKind = (key) => (key.xyxy === null ? "free" : key.soft ? "soft" : "hard");

export function getKeyAt(track, position, frameCount) {
  return track.keys.find((key) => getPosition(key, frameCount) === position);
}

/** Copies of the keys sorted by frame, each with its `position`. */
export function getSortedKeys(track, frameCount) {
  return track.keys
    .map((key) => ({ ...key, position: getPosition(key, frameCount) }))
    .sort((a, b) => a.position - b.position);
}

export const getBoxKeys = (track, frameCount) =>
  getSortedKeys(track, frameCount).filter((key) => key.xyxy);

export function withoutKey(track, position, frameCount) {
  return { ...track, keys: track.keys.filter((key) => getPosition(key, frameCount) !== position) };
}

/** Change fields of the key at a position, or add a key there. */
export function withKey(track, position, frameCount, fields) {
  const key = {
    frame: toStoredFrame(position, frameCount),
    ...getKeyAt(track, position, frameCount),
    ...fields,
  };
  const keys = [...withoutKey(track, position, frameCount).keys, key];
  return {
    ...track,
    keys: keys.sort((a, b) => getPosition(a, frameCount) - getPosition(b, frameCount)),
  };
}

export function withKeyMoved(track, from, to, frameCount) {
  const { xyxy, soft } = getKeyAt(track, from, frameCount);
  return withKey(withoutKey(track, from, frameCount), to, frameCount, { xyxy, soft });
}

/** Fit the track to a new frame count. End keys stay at the end, and no key is dropped. */
export function retimeTrack(track, oldFrameCount, frameCount) {
  let minPosition = 0;
  const keys = getSortedKeys(track, oldFrameCount).map(({ position, ...key }, index, all) => {
    const fromEnd = key.frame < 0 || toStoredFrame(position, oldFrameCount) < 0;
    const targetPosition = fromEnd ? position + frameCount - oldFrameCount : position;
    const newPosition = Math.min(
      Math.max(targetPosition, minPosition),
      frameCount - (all.length - index),
    );
    minPosition = newPosition + 1;
    return { ...key, frame: fromEnd ? newPosition - frameCount : newPosition };
  });
  return { ...track, keys };
}

/** Whether all keys resolve to distinct frames within `frameCount`. */
export function fitsFrameCount(track, frameCount) {
  const positions = track.keys.map((key) => getPosition(key, frameCount));
  const inside = positions.filter((position) => position >= 0 && position < frameCount);
  return new Set(inside).size === positions.length;
}

/** The last frame is stored as -1, so that the scene is valid for any frame count. */
function toStoredFrame(position, frameCount) {
  return position > 0 && position === frameCount - 1 ? -1 : position;
}
