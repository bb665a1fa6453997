// Drag handlers for the stage, selected by the active tool and the element's `data-handle`.

import { getElement } from "./dom.js";
import { onDrag } from "./drag.js";
import { addTrack, replaceTrack, setBox, setEndBox, setPath } from "./edits.js";
import {
  centerBoxAt,
  clamp,
  getArea,
  getCenter,
  getOffset,
  normalizeBox,
  resizeBox,
  roundCoordinates,
  simplifyPath,
  translateBox,
} from "./geometry.js";
import { discardUndoGroup } from "./history.js";
import { getBoxKeys } from "./keyframes.js";
import { showInfo } from "./notifications.js";
import { getBoxAt } from "./schedule.js";
import { getLastFrame, getSelectedTrack, state, updateState } from "./state.js";

const PATH_TOLERANCE = 0.004; // fraction of the image
const MIN_NEW_BOX_AREA = 0.01 ** 2;

export function mountGestures() {
  onDrag(getElement("stage"), (downEvent, undoGroup) => {
    const { handle, track, frame, ...details } =
      downEvent.target.closest("[data-handle]")?.dataset ?? {};
    if (state.tool === "box" || (state.tool === "select" && !handle)) {
      return drawBox(downEvent, undoGroup);
    }
    if (track) updateState({ selectedId: Number(track) });
    if (state.tool === "path") return drawPath();
    if (frame) updateState({ frame: Number(frame) });
    return DRAG_HANDLERS[handle](downEvent, undoGroup, details);
  });
}

const DRAG_HANDLERS = {
  box: (downEvent, undoGroup) =>
    dragBox(downEvent, (box, delta) => setBox(translateBox(box, delta), undoGroup)),
  side: (downEvent, undoGroup, { sides }) =>
    dragBox(downEvent, (box, delta) => setBox(resizeBox(box, sides, delta), undoGroup)),
  end: (downEvent, undoGroup) => ({
    ...dragBox(downEvent, (box, delta) => {
      setBox(
        centerBoxAt(box, translateBox(getPointerPosition(downEvent), delta)),
        undoGroup,
        getLastFrame(),
      );
    }),
    click: setEndBox,
  }),
  point: (downEvent, undoGroup, { index }) => ({
    move(event) {
      const track = getSelectedTrack();
      const path = track.path.with(Number(index), roundCoordinates(getPointerPosition(event)));
      replaceTrack({ ...track, path }, { undoGroup });
    },
  }),
};

/** Calls `onMove` with the box at pointerdown and the pointer's offset since then. */
function dragBox(downEvent, onMove) {
  const start = getPointerPosition(downEvent);
  const box = getBoxAt(getSelectedTrack(), state.frame);
  return { move: (event) => onMove(box, getOffset(start, getPointerPosition(event))) };
}

function drawBox(downEvent, undoGroup) {
  const start = getPointerPosition(downEvent);
  let box = null;
  let track = null;
  return {
    move(event) {
      const isFirstMove = box === null;
      box = normalizeBox([...start, ...getPointerPosition(event)]);
      if (isFirstMove) track = addTrack(box, undoGroup);
      else if (track) setBox(box, undoGroup);
    },
    drop() {
      if (getArea(box) < MIN_NEW_BOX_AREA) discardUndoGroup(undoGroup);
      else updateState({ tool: "select" });
    },
    click: () => updateState({ selectedId: null }),
  };
}

function drawPath() {
  const track = getSelectedTrack();
  if (!track) return showInfo("Start the path on an object's box.");
  if (track.keys.some((key) => key.xyxy === null)) {
    return showInfo("A free key would hide part of the path. Delete the object's free keys first.");
  }
  const [first] = getBoxKeys(track, state.project.numFrames);
  updateState({ frame: first.position, stroke: [getCenter(first.xyxy)] });
  return {
    move: (event) => updateState({ stroke: [...state.stroke, getPointerPosition(event)] }),
    drop() {
      setPath(simplifyPath(state.stroke, PATH_TOLERANCE).slice(1));
      updateState({ tool: "select" });
    },
  };
}

/** The pointer in fractions of the image, clamped to the stage so that boxes stay reachable. */
function getPointerPosition({ clientX, clientY }) {
  const stageRect = getElement("stage").getBoundingClientRect();
  const imageRect = getElement("image-area").getBoundingClientRect();
  return [
    (clamp(clientX, stageRect.left, stageRect.right) - imageRect.left) / imageRect.width,
    (clamp(clientY, stageRect.top, stageRect.bottom) - imageRect.top) / imageRect.height,
  ];
}
