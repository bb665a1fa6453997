// Conversion between `state.project` and the scene file format.

let lastId = 0;

export const createTrack = (fields) => ({ ...fields, id: ++lastId });

export function serializeScene({ tracks, margin }) {
  const entries = tracks.map(({ id, ...entry }) => entry);
  return JSON.stringify({ version: 1, units: "fractions", margin, tracks: entries });
}

/** Convert a validated scene. `width` and `height` are the default for its `canvas`. */
export function sceneToProject(scene, { width, height }) {
  const extent = scene.units === "pixels" ? (scene.canvas ?? [width, height]) : [1, 1];
  const toFractions = (numbers) => numbers.map((value, index) => value / extent[index % 2]);
  const tracks = scene.tracks.map((track) =>
    createTrack({
      ...track,
      keys: track.keys.map((key) => ({ ...key, xyxy: key.xyxy && toFractions(key.xyxy) })),
      path: track.path?.map(toFractions),
    }),
  );
  return { tracks, margin: scene.margin };
}
