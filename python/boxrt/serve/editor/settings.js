// The prompt and the video's settings. A field's name is its key in `state.settings`.

import { getElement, setValue } from "./dom.js";
import { setFrameCount } from "./edits.js";
import { showInfo } from "./notifications.js";
import { getCurrentPrompt, getPromptHelp } from "./prompt.js";
import { state, subscribe, updateState } from "./state.js";

export const setSetting = (name, value) =>
  updateState({ settings: { ...state.settings, [name]: value } });

export const getMaxFrameCount = () => Number(getElement("settings").elements.num_frames.max);

export function mountSettings() {
  const form = getElement("settings");
  const fields = form.elements;
  const { defaults, size_step: step } = state.model;
  for (const field of [fields.width, fields.height]) Object.assign(field, { step, min: step });
  fields.num_inference_steps.placeholder = defaults.num_inference_steps;
  fields.guidance_scale.placeholder = defaults.guidance_scale;
  getElement("prompt-help").textContent = getPromptHelp();

  form.addEventListener("change", ({ target }) => {
    const { name, value } = target;
    if (name === "prompt") setSetting(name, value.trim() ? value : null);
    else if (!target.validity.valid) handleInvalidField(target);
    else if (name === "num_frames") setFrameCount(target.valueAsNumber);
    else setSetting(name, value);
  });
  // A field inside a collapsed <details> cannot display its validation message.
  form.addEventListener(
    "invalid",
    ({ target }) => target.closest("details")?.toggleAttribute("open", true),
    true,
  );
  form.addEventListener("focusout", () => updateState());

  subscribe(() => {
    const values = {
      ...state.settings,
      prompt: getCurrentPrompt(),
      num_frames: state.project.numFrames,
    };
    for (const field of fields) setValue(field, values[field.name] ?? "");
  });
}

/** Required fields revert, because the stage depends on them. Others keep the invalid value. */
function handleInvalidField(field) {
  if (!field.required) setSetting(field.name, field.value);
  showInfo(`${field.labels[0].textContent.trim()}: ${field.validationMessage}`);
}
