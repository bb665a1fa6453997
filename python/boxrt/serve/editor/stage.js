// Renders the image, its crop, and each track's boxes and trajectory. gestures.js handles drags.

import {
  createElement,
  createSvgElement,
  formatPercent,
  getBoxStyle,
  getElement,
  setStyle,
  setText,
} from "./dom.js";
import { getArea, getCenter } from "./geometry.js";
import { createIcon } from "./icons.js";
import { getBoxKeys, getKeyAt, getKeyKind } from "./keyframes.js";
import { getBoxAt, getTrackColor, getTrackSchedule } from "./schedule.js";
import {
  getLastFrame,
  getSelectedTrack,
  getTrackName,
  selectSceneState,
  state,
  watch,
} from "./state.js";

const SIDES = ["n", "e", "s", "w", "nw", "ne", "se", "sw"];
const MIN_EXTENT = 1.12; // stage size relative to the image; leaves room to drag a box outside
const MAX_VISIBLE_KEYS = 9;
const MAX_POINT_HANDLES = 100;

export function mountStage() {
  watch(() => [state.project.photo], renderPhoto);
  watch(
    () => [...selectSceneState(), state.settings, state.tool, state.isDragging, state.stroke],
    () => {
      const { tracks } = state.project;
      setStyle(getElement("crop"), getBoxStyle(state.schedule.crop));
      getElement("stage").dataset.tool = state.tool;
      getElement("empty-stage").hidden = tracks.length > 0 || state.project.photo !== null;
      getElement("trajectories").replaceChildren(...tracks.map(createTrajectory));
      getElement("boxes").replaceChildren(...tracks.map(createBoxLayer));
      getElement("schedule-error").hidden = !state.scheduleError;
      setText(getElement("schedule-error-text"), state.scheduleError ?? "");
      setText(getElement("hint"), getHint());
      // Keep the zoom constant during a drag.
      if (!state.isDragging) fitImage();
    },
  );
}

function renderPhoto() {
  const { photo } = state.project;
  getElement("photo").replaceChildren(
    photo ? createElement("img", { src: photo.url, alt: "" }) : "",
  );
}

/** Zoom out until every key is visible and not covered by the error message. */
function fitImage() {
  const { width, height } = state.project.photo ?? state.settings;
  const corners = state.project.tracks.flatMap((track) =>
    track.keys.flatMap((key) => key.xyxy ?? []),
  );
  const extent = [MIN_EXTENT, MIN_EXTENT];
  corners.forEach((value, index) => {
    extent[index % 2] = Math.max(extent[index % 2], Math.abs(2 * value - 1));
  });
  const [x, y] = extent;
  setStyle(getElement("image-area"), {
    "--aspect": width / height,
    "--extent-x": x,
    "--extent-y": y,
    "--schedule-error-height": `${getElement("schedule-error").offsetHeight}px`,
  });
}

function getLayerAttributes(track) {
  const selectedClass = track.id === state.selectedId ? "selected" : "";
  return { class: `layer tinted ${selectedClass}`, style: { "--id-color": getTrackColor(track) } };
}

/** The polyline through the box centers, with a dot for each frame. */
function createTrajectory(track) {
  const createPolyline = (points) => createSvgElement("polyline", { points: points.join(" ") });
  if (state.stroke && track.id === state.selectedId) {
    return createSvgElement("g", getLayerAttributes(track), createPolyline(state.stroke));
  }
  const centers = getTrackSchedule(track).objectBoxes.map((box) => box && getCenter(box));
  const segments = centers.map(
    (center, frame) => center && `${centers[frame - 1] ? "L" : "M"}${center}`,
  );
  const dots = centers.map((center) => center && `M${center}h0.00001`);
  return createSvgElement(
    "g",
    getLayerAttributes(track),
    createSvgElement("path", { d: segments.join("") }),
    createSvgElement("path", { class: "dots", d: dots.join("") }),
  );
}

function createBoxLayer(track) {
  const { frame, project } = state;
  const { modelBoxes, objectBoxes } = getTrackSchedule(track);
  const key = getKeyAt(track, frame, project.numFrames);
  const isSelected = track.id === state.selectedId;
  const keys = getBoxKeys(track, project.numFrames);
  // Imported tracks have a key on every frame, so show only the first and the last.
  const visibleKeys = keys.length > MAX_VISIBLE_KEYS ? [keys[0], keys.at(-1)] : keys;
  const kind = key ? getKeyKind(key) : objectBoxes[frame] ? "interpolated" : "free";
  const isVisible = kind !== "free" || (isSelected && !state.isPlaying);
  return createElement(
    "div",
    getLayerAttributes(track),
    !key &&
      modelBoxes[frame] &&
      createElement("div", { class: "box scheduled", style: getBoxStyle(modelBoxes[frame]) }),
    visibleKeys
      .filter(({ position }) => position !== frame)
      .map((other) => createKeyframeBox(track, other)),
    isVisible && createCurrentBox(track, kind),
    isSelected && createPointHandles(track),
  );
}

function createDraggableBox(track, box, attributes, ...children) {
  // Smaller boxes get a higher z-index, so that every box can be clicked.
  const style = { ...getBoxStyle(box), "--z-index": Math.round(100 / (1 + 10 * getArea(box))) };
  const dragAttributes = { "data-handle": "box", "data-track": track.id, style };
  return createElement("div", { ...dragAttributes, ...attributes }, ...children);
}

function createKeyframeBox(track, key) {
  const { position } = key;
  const label = { [getLastFrame()]: "End", 0: "Start" }[position] ?? `Frame ${position}`;
  const attributes = { class: `box other ${getKeyKind(key)}`, "data-frame": position };
  return createDraggableBox(
    track,
    key.xyxy,
    attributes,
    createElement("span", { class: "frame-label" }, label),
  );
}

function createCurrentBox(track, kind) {
  const isEditable = track.id === state.selectedId && state.tool === "select" && !state.isPlaying;
  const createResizeHandle = (sides) =>
    createElement("i", { class: "resize-handle", "data-handle": "side", "data-sides": sides });
  const box = getBoxAt(track, state.frame);
  return createDraggableBox(
    track,
    box,
    { class: `box current ${kind}` },
    createElement("span", { class: "tag" }, getTrackName(track), kind === "free" && " · free"),
    isEditable && SIDES.map(createResizeHandle),
    isEditable && !state.isDragging && isStationary(track) && createEndHandle(box),
  );
}

/** The handle points to the side that has more space. */
function createEndHandle(box) {
  const side = getCenter(box)[0] > 0.5 ? "left" : "right";
  const attributes = {
    class: `end-handle ${side}`,
    "data-handle": "end",
    title: "Set the end box",
  };
  return createElement("i", attributes, createIcon("arrow"));
}

function createPointHandles({ path = [] }) {
  if (state.tool !== "select" || state.isPlaying || path.length > MAX_POINT_HANDLES) return [];
  return path.map(([x, y], index) => {
    const style = { left: formatPercent(x), top: formatPercent(y) };
    return createElement("i", {
      class: "point",
      "data-handle": "point",
      "data-index": index,
      style,
    });
  });
}

function isStationary(track) {
  const [first, second] = getBoxKeys(track, state.project.numFrames);
  return !track.path && !second && first.position < getLastFrame();
}

function getHint() {
  const track = getSelectedTrack();
  if (state.tool === "path") return "Draw from a box to where it should end";
  if (state.project.tracks.length === 0) {
    return state.project.photo ? "Drag a box around an object" : "";
  }
  if (state.tool === "box") return "Drag to draw a box";
  if (!track) return "Click a box to edit it, or drag to draw another";
  if (isStationary(track)) return "Drag the arrow to where the object should end";
  if (!getKeyAt(track, state.frame, state.project.numFrames)) {
    return "Move the box to add a key here";
  }
  return "Press Space to preview the motion, then Generate";
}
