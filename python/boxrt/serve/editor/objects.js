// The left panel: the photo, the list of objects, and the selected box's coordinates.

import { createElement, getElement, hexToRgb, setStyle, setValue } from "./dom.js";
import { deleteTrack, replaceTrack, setBox } from "./edits.js";
import { createIcon } from "./icons.js";
import { getBoxAt, getTrackColor } from "./schedule.js";
import {
  getSelectedTrack,
  getTrackById,
  getTrackName,
  state,
  subscribe,
  updateState,
  watch,
} from "./state.js";

export function mountObjects() {
  watch(() => [state.project.photo], renderPhoto);
  // Rebuild the rows only when the track ids change, because rebuilding loses the input focus.
  watch(
    () => [state.project.tracks.map((track) => track.id).join()],
    () =>
      getElement("objects").replaceChildren(...state.project.tracks.map(({ id }) => createRow(id))),
  );
  subscribe(() => {
    state.project.tracks.forEach((track, index) =>
      renderRow(getElement("objects").children[index], track),
    );
    renderCoordinates();
  });
  getElement("coordinates").addEventListener("change", applyCoordinate);
  getElement("coordinates").addEventListener("focusout", () => updateState());
}

function renderPhoto() {
  const { photo } = state.project;
  getElement("add-photo").hidden = photo !== null;
  getElement("photo-card").hidden = photo === null;
  if (!photo) return;
  getElement("photo-thumb").src = photo.url;
  getElement("photo-name").textContent = photo.name;
  getElement("photo-size").textContent = `${photo.width} × ${photo.height}`;
}

function createRow(id) {
  const setField = (name, value) =>
    replaceTrack({ ...getTrackById(id), [name]: value }, { undoGroup: `${name} ${id}` });
  const color = createElement("input", {
    type: "color",
    title: "The object's id. It does not affect its appearance.",
  });
  const phrase = createElement("input", {
    type: "text",
    maxlength: 1000,
    placeholder: "Describe it",
  });
  const deleteButton = createElement("button", { class: "icon-button" }, createIcon("trash"));
  const row = createElement(
    "li",
    { class: "object tinted" },
    createElement("span", { class: "swatch" }, color),
    phrase,
    deleteButton,
  );
  color.addEventListener("input", () => setField("color", hexToRgb(color.value)));
  phrase.addEventListener("input", () => setField("phrase", phrase.value.trim() || undefined));
  phrase.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && !event.isComposing) getElement("stage").focus();
  });
  deleteButton.addEventListener("click", () => deleteTrack(id));
  row.addEventListener("focusin", () => updateState({ selectedId: id, undoGroup: null }));
  return row;
}

function renderRow(row, track) {
  const [color, phrase, deleteButton] = row.querySelectorAll("input, button");
  const number = state.project.tracks.indexOf(track) + 1;
  row.classList.toggle("selected", track.id === state.selectedId);
  setStyle(row, { "--id-color": getTrackColor(track) });
  setValue(color, getTrackColor(track));
  setValue(phrase, track.phrase ?? "");
  color.ariaLabel = `Colour of object ${number}`;
  phrase.ariaLabel = `Phrase of object ${number}`;
  deleteButton.ariaLabel = `Delete ${getTrackName(track)}`;
}

function getCoordinates() {
  const [x0, y0, x1, y1] = getBoxAt(getSelectedTrack(), state.frame);
  return { x: x0, y: y0, w: x1 - x0, h: y1 - y0 };
}

function renderCoordinates() {
  getElement("inspector").hidden = !getSelectedTrack();
  if (!getSelectedTrack()) return;
  getElement("inspector-frame").textContent = `Frame ${state.frame}`;
  for (const [name, value] of Object.entries(getCoordinates())) {
    setValue(getElement("coordinates").elements[name], Number((value * 100).toFixed(1)));
  }
}

function applyCoordinate({ target }) {
  if (!getSelectedTrack() || !target.reportValidity()) return;
  const { x, y, w, h } = { ...getCoordinates(), [target.name]: target.valueAsNumber / 100 };
  setBox([x, y, x + w, y + h]);
}
