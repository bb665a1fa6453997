// Default phrases and prompt, so that the first video needs no typing.

import { state } from "./state.js";

// The bundled model has a small vocabulary. The colors are in the order of the server's palette.
const SHAPES_PHRASES = [
  "a red ball",
  "a green triangle",
  "a blue block",
  "a yellow diamond",
  "a purple ball",
  "a cyan block",
];
const SHAPES_HELP =
  "This model knows up to three red, green, blue, yellow, purple or cyan balls, blocks, " +
  "triangles or diamonds, on white, grey or black.";

const isShapesModel = () => state.model.id === "shapes";
const getPhrases = () => state.project.tracks.map((track) => track.phrase).filter(Boolean);

export const getPromptHelp = () => (isShapesModel() ? SHAPES_HELP : "");

export function suggestPhrase() {
  const candidates = [...SHAPES_PHRASES.slice(state.project.tracks.length), ...SHAPES_PHRASES];
  return isShapesModel() ? candidates.find((phrase) => !getPhrases().includes(phrase)) : undefined;
}

/** The user's prompt or, if there is none, one built from the tracks' phrases. */
export function getCurrentPrompt() {
  const subjects = getPhrases().join(" and ");
  const defaultPrompt = isShapesModel()
    ? `${subjects || SHAPES_PHRASES[0]} on a white background`
    : subjects;
  return state.settings.prompt ?? defaultPrompt;
}
