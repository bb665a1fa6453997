// Waits for the server's model, then mounts the editor's components.

import { getModel, sleep } from "./api.js";
import { mountControls } from "./controls.js";
import { getElement, setText } from "./dom.js";
import { mountFiles } from "./files.js";
import { mountGeneration } from "./generation.js";
import { mountGestures } from "./gestures.js";
import { mountIcons } from "./icons.js";
import { formatError, mountNotifications } from "./notifications.js";
import { mountObjects } from "./objects.js";
import { mountPlayer } from "./player.js";
import { mountSchedule } from "./schedule.js";
import { mountSettings } from "./settings.js";
import { mountStage } from "./stage.js";
import { state, updateState } from "./state.js";
import { mountPlayback, mountTimeline } from "./timeline.js";

const RETRY_DELAY_MS = 1000;

async function waitForModel() {
  for (;;) {
    try {
      return await getModel();
    } catch (error) {
      setText(getElement("loading-text"), formatError(error));
      await sleep(RETRY_DELAY_MS);
    }
  }
}

mountIcons();
const model = await waitForModel();
const { width, height, fps, negative_prompt, num_frames: numFrames } = model.defaults;
updateState({
  model,
  project: { ...state.project, numFrames },
  settings: { ...state.settings, width, height, fps, negative_prompt },
});

mountSchedule();
mountStage();
mountGestures();
mountTimeline();
mountPlayback();
mountObjects();
mountSettings();
mountGeneration();
mountPlayer();
mountFiles();
mountNotifications();
mountControls();

getElement("model").textContent = model.id;
getElement("loading").hidden = true;
getElement("editor").hidden = false;
