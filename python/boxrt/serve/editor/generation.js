// Submits one generation job at a time, polls it, and fetches its result.

import * as api from "./api.js";
import { getElement, setText } from "./dom.js";
import { formatError } from "./notifications.js";
import { getCurrentPrompt } from "./prompt.js";
import { serializeScene } from "./scene.js";
import { state, updateState, watch } from "./state.js";

const POLL_INTERVAL_MS = 250;
const STATUS_LABELS = {
  sending: "Sending",
  queued: "Waiting in the queue",
  in_progress: "Generating",
  completed: "Fetching the video",
  unreachable: "Waiting for the server",
};
const FIELD_LABELS = {
  num_frames: "Frames",
  num_inference_steps: "Steps",
  guidance_scale: "Guidance",
  negative_prompt: "Negative prompt",
  input_reference: "First frame",
};

export function mountGeneration() {
  watch(() => [state.job, state.jobError], renderJob);
}

export async function generate() {
  if (!getElement("settings").reportValidity()) return;
  const cancel = new AbortController();
  const { tracks } = state.project;
  // Ignore updates from a cancelled job, because a newer one may have started.
  const updateUnlessCancelled = (changes) => cancel.signal.aborted || updateState(changes);
  const onProgress = ({ status, progress }) =>
    updateUnlessCancelled({ job: { status, progress, cancel } });
  updateState({ jobError: null });
  onProgress({ status: "sending", progress: 0 });
  try {
    const result = await pollJob(
      await api.createVideo(getRequestFields()),
      onProgress,
      cancel.signal,
    );
    updateUnlessCancelled({ job: null, result, results: [...state.results, result] });
  } catch (error) {
    const message = error.message.replace(/^\w+(?=:)/, (name) => FIELD_LABELS[name] ?? name);
    updateUnlessCancelled({ job: null, jobError: formatError({ message }, tracks) });
  }
}

export function cancelJob() {
  state.job.cancel.abort();
  updateState({ job: null });
}

function getRequestFields() {
  const { width, height, negative_prompt, ...settings } = state.settings;
  const { model, project } = state;
  return {
    ...settings,
    prompt: getCurrentPrompt(),
    // The default is omitted, because an explicit negative prompt is an error at guidance 1.
    negative_prompt: negative_prompt === model.defaults.negative_prompt ? null : negative_prompt,
    size: api.formatSize({ width, height }),
    num_frames: project.numFrames,
    scene: project.tracks.length > 0 ? serializeScene(project) : null,
    input_reference: project.photo?.blob,
  };
}

/** Resolves to the job's result, or to null once a cancelled job has been deleted. */
async function pollJob(job, onProgress, signal) {
  while (!signal.aborted) {
    onProgress(job);
    if (job.status === "failed") throw new Error(job.error.message);
    try {
      if (job.status === "completed") return await fetchResult(job);
      await api.sleep(POLL_INTERVAL_MS);
      job = await api.getVideo(job.id);
    } catch (error) {
      // The job keeps running during a connection failure, so keep polling.
      if (!error.isTransient) throw error;
      job = { ...job, status: "unreachable" };
    }
  }
  await api.deleteVideo(job.id);
  return null;
}

/** Stores the video as a blob: a video element cannot send the API key, and results expire. */
async function fetchResult(job) {
  const [video, boxes] = await Promise.all([api.getContent(job.id), api.getBoxes(job.id)]);
  return { ...job, boxes, url: URL.createObjectURL(video) };
}

function renderJob() {
  const { job, jobError } = state;
  getElement("generate").hidden = job !== null;
  getElement("job").hidden = job === null;
  getElement("job-error").hidden = !jobError;
  getElement("job-error-text").textContent = jobError ?? "";
  if (!job) return;
  setText(getElement("job-status"), STATUS_LABELS[job.status]);
  getElement("job-percent").textContent = `${Math.round(job.progress)}%`;
  getElement("job-progress").value = job.progress;
}
