// The timeline: a ruler, one row of keys per track, and the playhead with its preview playback.

import { createElement, formatPercent, getElement, setStyle } from "./dom.js";
import { onDrag } from "./drag.js";
import { addKey, getCurrentKey, moveKey } from "./edits.js";
import { clamp } from "./geometry.js";
import { getKeyAt, getKeyKind, getSortedKeys } from "./keyframes.js";
import { getTrackColor, getTrackSchedule } from "./schedule.js";
import {
  getLastFrame,
  getSelectedTrack,
  getTrackName,
  selectSceneState,
  state,
  updateState,
  watch,
} from "./state.js";

const TICK_STRIDES = [1, 2, 5, 10, 20, 50];
const MAX_TICKS = 16;

const getFrameOffset = (frame) => formatPercent(frame / Math.max(getLastFrame(), 1));

export const seek = (frame) =>
  updateState({ frame: clamp(frame, 0, getLastFrame()), isPlaying: false });

/** Seek to the selected track's next key, or to its previous key if `direction` is -1. */
export function seekKey(direction) {
  const keys = getSortedKeys(getSelectedTrack(), state.project.numFrames);
  const candidates = keys.filter(({ position }) => Math.sign(position - state.frame) === direction);
  seek(candidates.at(direction > 0 ? 0 : -1)?.position ?? state.frame);
}

export function mountPlayback() {
  let timer;
  const advanceFrame = () => updateState({ frame: (state.frame + 1) % state.project.numFrames });
  watch(
    () => [state.isPlaying, state.settings.fps],
    () => {
      clearInterval(timer);
      if (state.isPlaying) timer = setInterval(advanceFrame, 1000 / state.settings.fps);
    },
  );
}

export function mountTimeline() {
  const trackArea = getElement("track-area");
  let pressedLane = false;
  onDrag(trackArea, (downEvent, undoGroup) => {
    const row = downEvent.target.closest("[data-track]");
    const key = downEvent.target.closest("[data-frame]");
    pressedLane = downEvent.target.closest(".row .lane") !== null;
    if (row) updateState({ selectedId: Number(row.dataset.track) });
    if (downEvent.target.closest(".row-name")) return {};
    seek(key ? Number(key.dataset.frame) : getFrameAtPointer(downEvent));
    return {
      move: (event) =>
        key ? moveKey(getFrameAtPointer(event), undoGroup) : seek(getFrameAtPointer(event)),
    };
  });
  trackArea.addEventListener("dblclick", () => {
    if (pressedLane && getSelectedTrack() && !getCurrentKey()) addKey();
  });
  getElement("ruler").addEventListener("keydown", (event) => {
    const delta = { ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1 }[event.key];
    if (!delta) return;
    event.preventDefault();
    seek(state.frame + delta);
  });
  watch(() => [state.project.numFrames], renderRuler);
  watch(selectSceneState, () => {
    getElement("rows").replaceChildren(...state.project.tracks.map(createRow));
    renderPlayhead();
  });
  watch(
    () => [state.selectedId],
    () => trackArea.querySelector(".selected")?.scrollIntoView({ block: "nearest" }),
  );
}

function getFrameAtPointer({ clientX }) {
  const { left, width } = getElement("ruler").getBoundingClientRect();
  return Math.round(clamp((clientX - left) / width, 0, 1) * getLastFrame());
}

function renderRuler() {
  const frameCount = state.project.numFrames;
  const stride = TICK_STRIDES.find((candidate) => frameCount / candidate <= MAX_TICKS);
  const frames = Array.from(
    { length: Math.ceil(frameCount / stride) },
    (_, index) => index * stride,
  );
  const createTick = (frame) =>
    createElement("span", { class: "tick", style: { left: getFrameOffset(frame) } }, `${frame}`);
  getElement("ruler").replaceChildren(...frames.map(createTick));
  getElement("ruler").ariaValueMax = getLastFrame();
}

function renderPlayhead() {
  setStyle(getElement("playhead"), { left: getFrameOffset(state.frame) });
  getElement("playhead").dataset.label = state.frame;
  getElement("ruler").ariaValueNow = state.frame;
  getElement("frame-current").textContent = state.frame;
  getElement("frame-last").textContent = getLastFrame();
}

function createRow(track) {
  const isSelected = track.id === state.selectedId;
  const createMarker = (key) =>
    createElement("i", {
      class: `key ${getKeyKind(key)} ${isSelected && key.position === state.frame ? "active" : ""}`,
      role: "img",
      title: `Frame ${key.position}, ${getKeyKind(key)} key`,
      "data-frame": key.position,
      style: { left: getFrameOffset(key.position) },
    });
  const createSpan = ([start, last]) => {
    // A range that is followed by a free key extends to that key.
    const end = getKeyAt(track, last + 1, state.project.numFrames) ? last + 1 : last;
    return createElement("i", {
      class: "span",
      style: { left: getFrameOffset(start), width: getFrameOffset(end - start) },
    });
  };
  return createElement(
    "div",
    {
      class: `row tinted ${isSelected ? "selected" : ""}`,
      role: "group",
      "aria-label": getTrackName(track),
      "data-track": track.id,
      style: { "--id-color": getTrackColor(track) },
    },
    createElement("span", { class: "row-name" }, getTrackName(track)),
    createElement(
      "div",
      { class: "lane" },
      findActiveRanges(getTrackSchedule(track).objectBoxes.slice(0, state.project.numFrames)).map(
        createSpan,
      ),
      getSortedKeys(track, state.project.numFrames).map(createMarker),
    ),
  );
}

/** The first and last frame of each range in which the object is constrained. */
function findActiveRanges(boxes) {
  const ranges = [];
  boxes.forEach((box, frame) => {
    if (box && boxes[frame - 1]) ranges.at(-1)[1] = frame;
    else if (box) ranges.push([frame, frame]);
  });
  return ranges;
}
