// DOM helpers. Text is always inserted as a text node, never parsed as markup.

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, attributes, ...children) {
  return initializeElement(document.createElement(tag), attributes, children);
}

export function createSvgElement(tag, attributes, ...children) {
  return initializeElement(
    document.createElementNS("http://www.w3.org/2000/svg", tag),
    attributes,
    children,
  );
}

/** `style` is an object, because the Content Security Policy forbids the `style` attribute. */
function initializeElement(element, { style = {}, ...attributes }, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  setStyle(element, style);
  element.append(...children.flat().filter(Boolean));
  return element;
}

export function setStyle(element, style) {
  for (const [name, value] of Object.entries(style)) element.style.setProperty(name, value);
}

/** Skips unchanged text, because screen readers announce a live region on every write. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Set a field's value, unless the field has focus. */
export function setValue(field, value) {
  if (field !== document.activeElement) field.value = value;
}

export const formatPercent = (fraction) => `${fraction * 100}%`;

/** The style that positions an element at a box, given in fractions of its parent. */
export function getBoxStyle([x0, y0, x1, y1]) {
  return {
    left: formatPercent(x0),
    top: formatPercent(y0),
    width: formatPercent(x1 - x0),
    height: formatPercent(y1 - y0),
  };
}

export function rgbToHex(rgb) {
  const bytes = rgb.map((channel) => Math.round(channel * 255));
  return `#${bytes.map((byte) => byte.toString(16).padStart(2, "0")).join("")}`;
}

export function hexToRgb(hex) {
  return hex.match(/\w\w/g).map((byte) => parseInt(byte, 16) / 255);
}

export function downloadUrl(url, name) {
  createElement("a", { href: url, download: name }).click();
}
