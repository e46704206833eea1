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

export const urlOf = (parts, type) => URL.createObjectURL(new Blob(parts, { type }));
