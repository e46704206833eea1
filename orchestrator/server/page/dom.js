// What a model or a pipeline file says is only ever set as text.

export const $ = (id) => document.getElementById(id);

export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Setting the same text again would have a screen reader repeat it.
export function write(element, text) {
  if (element.textContent !== String(text)) element.textContent = text;
}

export function badge(element, state) {
  write(element, state);
  element.dataset.state = state;
  element.hidden = false;
}

export const fromBase64 = (text) => Uint8Array.from(atob(text), (char) => char.charCodeAt(0));

// Every number keeps its own digits, for `JSON.stringify` to write again. As a JavaScript number,
// an integer above 2^53 would be rounded, and 1.0 would become the integer 1.
export const parseExactly = (json) =>
  JSON.parse(json, (_, value, { source }) => (typeof value === "number" ? JSON.rawJSON(source) : value));

export const urlOf = (parts, type) => URL.createObjectURL(new Blob(parts, { type }));
