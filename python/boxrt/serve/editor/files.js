// Opening photos and scene files (picker, drop, paste), saving, and the unsaved-changes warning.

import { validateScene } from "./api.js";
import { downloadUrl, getElement } from "./dom.js";
import { applyEdit } from "./history.js";
import { fitsFrameCount } from "./keyframes.js";
import { formatError, showInfo, showWarning } from "./notifications.js";
import { sceneToProject, serializeScene } from "./scene.js";
import { getMaxFrameCount } from "./settings.js";
import { state, updateState, watch } from "./state.js";

// Track files are sent as scenes, because the server's error explains how to import them.
const SCENE_FILE_PATTERN = /\.(json|txt|csv|tsv|xml)$/i;

// Serializes the asynchronous reads, so that files open in order.
let openQueue = Promise.resolve();

export function mountFiles() {
  bindFilePicker(getElement("photo-picker"), openPhoto);
  bindFilePicker(getElement("scene-picker"), openScene);
  addEventListener("paste", (event) => {
    const isText = event.clipboardData.types.includes("text/plain");
    if (!(isText && event.target.matches("input, textarea"))) openFiles(event.clipboardData.files);
  });
  bindFileDrop();
  addEventListener("beforeunload", (event) => {
    if (isUnsaved() || state.job) event.preventDefault();
  });
  watch(
    () => [state.project, state.file],
    () => {
      getElement("file-name").textContent = state.file.name;
      getElement("unsaved").hidden = !isUnsaved();
    },
  );
}

export async function saveScene() {
  const { project, file } = state;
  const text = serializeScene(project);
  try {
    // The server formats the file. If it is unreachable, save the unformatted JSON.
    const formatted = await validateScene(text).catch((error) => {
      if (!error.isTransient) throw error;
      return text;
    });
    downloadUrl(
      URL.createObjectURL(new Blob([formatted], { type: "application/json" })),
      file.name,
    );
    updateState({ file: { ...file, text }, notification: null });
  } catch (error) {
    showWarning(`Not saved. ${formatError(error, project.tracks)}`);
  }
}

const isUnsaved = () =>
  state.project.tracks.length > 0 && serializeScene(state.project) !== state.file.text;

function bindFilePicker(picker, read) {
  picker.addEventListener("change", () => {
    for (const file of picker.files) enqueueFile(read, file);
    picker.value = ""; // otherwise picking the same file again fires no change event
  });
}

function bindFileDrop() {
  const setHighlight = (isOn) => document.body.classList.toggle("dropping", isOn);
  addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    setHighlight(true);
  });
  addEventListener("dragleave", (event) => event.relatedTarget || setHighlight(false));
  addEventListener("drop", (event) => {
    setHighlight(false);
    if (event.dataTransfer.files.length === 0) return;
    event.preventDefault();
    openFiles(event.dataTransfer.files);
  });
}

/** Open the photo first, because a scene's pixel coordinates may refer to it. */
function openFiles([...files]) {
  const scene = files.find((file) => SCENE_FILE_PATTERN.test(file.name));
  const photo = files.find((file) => !SCENE_FILE_PATTERN.test(file.name));
  if (photo) enqueueFile(openPhoto, photo);
  if (scene) enqueueFile(openScene, scene);
}

function enqueueFile(read, file) {
  // Cleared here rather than on success, so that opening a scene keeps the photo's error visible.
  updateState({ notification: null });
  openQueue = openQueue
    .then(() => read(file))
    .catch((error) => showWarning(`Cannot open ${file.name}. ${formatError(error)}`));
}

async function openPhoto(file) {
  applyEdit({ photo: await readPhoto(file) });
}

async function openScene(file) {
  const scene = JSON.parse(await validateScene(file));
  const project = sceneToProject(scene, state.project.photo ?? state.settings);
  const text = serializeScene(project);
  if (scene.units === "pixels") {
    await validateScene(text).catch((error) => {
      if (error.status !== 400) throw error;
      throw new Error("Its pixel coordinates are far outside the image; add its photo first.");
    });
  }
  const numFrames = findFrameCount(project.tracks);
  const hasGrown = numFrames > state.project.numFrames;
  const viewChanges = {
    file: { name: file.name, text },
    selectedId: project.tracks[0]?.id,
    frame: 0,
  };
  applyEdit({ ...project, numFrames }, viewChanges);
  if (hasGrown && !state.notification) {
    showInfo(`The video now has ${numFrames} frames, to fit the scene's keys.`);
  }
}

function findFrameCount(tracks) {
  for (let frameCount = state.project.numFrames; frameCount <= getMaxFrameCount(); frameCount++) {
    if (tracks.every((track) => fitsFrameCount(track, frameCount))) return frameCount;
  }
  throw new Error(`Its keys need a video of more than ${getMaxFrameCount()} frames.`);
}

// Browsers and the server apply EXIF orientation identically for these types, but not for WebP.
const PASSTHROUGH_TYPES = ["image/jpeg", "image/png"];

async function readPhoto(file) {
  // Copied, because the browser cannot upload a file that has changed on disk since it was picked.
  const copy = new Blob([await file.arrayBuffer()], { type: file.type });
  const image = Object.assign(new Image(), { src: URL.createObjectURL(copy) });
  await image.decode().catch(() => {
    throw new Error("This browser cannot decode the image; save it as PNG or JPEG.");
  });
  const size = { width: image.naturalWidth, height: image.naturalHeight };
  const blob = PASSTHROUGH_TYPES.includes(file.type) ? copy : await encodePng(image, size);
  return { name: file.name, blob, url: URL.createObjectURL(blob), ...size };
}

function encodePng(image, { width, height }) {
  const canvas = new OffscreenCanvas(width, height);
  canvas.getContext("2d").drawImage(image, 0, 0, width, height);
  return canvas.convertToBlob();
}
