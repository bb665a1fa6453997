// The video player, which overlays the scheduled boxes on a generated result.

import { createElement, downloadUrl, getBoxStyle, getElement, rgbToHex, setStyle } from "./dom.js";
import { setSetting } from "./settings.js";
import { state, updateState, watch } from "./state.js";

export function mountPlayer() {
  const video = getElement("video");
  const scrubber = getElement("scrubber");

  // `currentTime` runs ahead of the displayed frame, whose timestamp is `mediaTime`.
  const onFrame = (_, { mediaTime }) => {
    renderOverlay(Math.round(mediaTime * state.result.fps));
    video.requestVideoFrameCallback(onFrame);
  };
  video.requestVideoFrameCallback(onFrame);

  for (const type of ["play", "pause", "emptied"]) {
    video.addEventListener(type, () => updateState());
  }
  video.addEventListener("error", () => {
    updateState({ jobError: "This browser cannot play the video. Download it to watch it." });
  });
  scrubber.addEventListener("input", () => {
    video.pause();
    // Seek to the middle of the frame, so that rounding cannot select an adjacent one.
    video.currentTime = (scrubber.valueAsNumber + 0.5) / state.result.fps;
  });
  watch(() => [state.result], renderResult);
  watch(
    () => [state.overlay],
    () => (getElement("overlay").hidden = !state.overlay),
  );
}

export const isVideoPlaying = () => !getElement("video").paused;

export function toggleVideo() {
  // Pausing before playback has begun rejects the promise, which is harmless.
  if (isVideoPlaying()) getElement("video").pause();
  else getElement("video").play().catch(console.debug);
}

export function toggleFullscreen() {
  if (document.fullscreenElement) document.exitFullscreen();
  else getElement("player").requestFullscreen();
}

export const getAdjacentResult = (delta) =>
  state.results[state.results.indexOf(state.result) + delta];
export const downloadVideo = () => downloadUrl(state.result.url, `video-${state.result.seed}.mp4`);
export const isSeedLocked = () => state.settings.seed === state.result?.seed;
export const toggleSeed = () => setSetting("seed", isSeedLocked() ? "" : state.result.seed);

function renderResult() {
  const { result, results } = state;
  getElement("player").hidden = !result;
  getElement("no-video").hidden = Boolean(result);
  getElement("pager").hidden = results.length < 2;
  if (!result) return;
  const [width, height] = result.size.split("x");
  setStyle(getElement("video-frame"), { "--aspect": width / height });
  getElement("result-number").textContent = `${results.indexOf(result) + 1} / ${results.length}`;
  getElement("result-seed").textContent = `Seed ${result.seed}`;
  getElement("scrubber").max = result.num_frames - 1;
  getElement("video").src = result.url;
  renderOverlay(0);
  getElement("player").parentElement.scrollIntoView({ block: "nearest" });
}

function renderOverlay(frame) {
  const { frames, colors } = state.result.boxes;
  const createOutline = ({ xyxy, hard }, index) =>
    createElement("div", {
      class: `box tinted ${hard ? "hard" : "soft"}`,
      style: { ...getBoxStyle(xyxy), "--id-color": rgbToHex(colors[index]) },
    });
  const outlines = (frames[frame] ?? []).map((box, index) => box && createOutline(box, index));
  getElement("overlay").replaceChildren(...outlines.filter(Boolean));
  getElement("frame-number").textContent = frame;
  // While paused the scrubber sets the position, and a late callback must not overwrite it.
  if (isVideoPlaying() || getElement("video").currentTime === 0) {
    getElement("scrubber").value = frame;
  }
}
