// Line icons, each a single path in a 20x20 view box.

import { createSvgElement } from "./dom.js";

const PATHS = {
  select: "M4.5 3.5l11.5 5-5 2-2 5.5z",
  box: "M6 4.5h8M6 15.5h8M4.5 6v8M15.5 6v8M3 3h3v3H3zM14 3h3v3h-3zM3 14h3v3H3zM14 14h3v3h-3z",
  path: "M3 16c0-9 4-11 6-6s5 4 7.5-5.5M13 5.5l3.7-1.7 1.3 3.7",
  arrow: "M4 10h12M11.5 5.5L16 10l-4.5 4.5",
  undo: "M7 4L3.5 7.5 7 11M3.5 7.5H12a4.25 4.25 0 010 8.5H8",
  redo: "M13 4l3.5 3.5L13 11M16.5 7.5H8A4.25 4.25 0 008 16h4",
  open: "M3 15.5v-11h4.5l1.5 2h6.5V9M3 15.5L5.5 9H18l-2.5 6.5z",
  download: "M10 3v9.5M6 8.5l4 4 4-4M3.5 13.5v3h13v-3",
  keyboard: "M2.5 5h15v10h-15zM6 8.25h.01M10 8.25h.01M14 8.25h.01M7 12h6",
  photo: "M3 4h14v12H3zM3 13.5l4-4 4 4 2.5-2.5 3.5 3.5M13 7.5h.01",
  plus: "M10 4.5v11M4.5 10h11",
  close: "M5.5 5.5l9 9M14.5 5.5l-9 9",
  trash: "M4 6h12M8 6V3.5h4V6M5.5 6l.7 10.5h7.6L14.5 6",
  play: "M6.5 4.5l9 5.5-9 5.5z",
  pause: "M6 4.5h2v11H6zM12 4.5h2v11h-2z",
  first: "M5 5v10M15 5l-7 5 7 5z",
  last: "M15 5v10M5 5l7 5-7 5z",
  previous: "M12 5.5L7.5 10l4.5 4.5",
  next: "M8 5.5l4.5 4.5L8 14.5",
  key: "M8.5 6.5l5 5-5 5-5-5zM15 2.5v5M12.5 5h5",
  expand: "M3.5 8V3.5H8M12 3.5h4.5V8M16.5 12v4.5H12M8 16.5H3.5V12",
  reuse: "M4 9V8a3 3 0 013-3h9M13.5 2.5L16 5l-2.5 2.5M16 11v1a3 3 0 01-3 3H4l2.5 2.5",
  film: "M3 4h14v12H3zM6.5 4v12M13.5 4v12M3 8h3.5M3 12h3.5M13.5 8H17M13.5 12H17",
  spark: "M10 3c.6 4.2 2.8 6.4 7 7-4.2.6-6.4 2.8-7 7-.6-4.2-2.8-6.4-7-7 4.2-.6 6.4-2.8 7-7z",
  warning: "M10 3.5L17.5 16h-15zM10 8.5v3M10 13.75h.01",
};

export function createIcon(name) {
  const attributes = { class: `icon ${name}-icon`, viewBox: "0 0 20 20", "aria-hidden": true };
  return createSvgElement("svg", attributes, createSvgElement("path", { d: PATHS[name] }));
}

/** Add the icons named by `data-icon`. If there are two, CSS selects one by `aria-pressed`. */
export function mountIcons() {
  for (const element of document.querySelectorAll("[data-icon]")) {
    element.prepend(...element.dataset.icon.split(" ").map(createIcon));
  }
}
