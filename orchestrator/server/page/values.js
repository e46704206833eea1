// A stage's output that is not streamed text, sound or video. docs/guides/server.md gives its JSON form.

import { fromBase64, make, stringifyExactly, urlOf } from "./dom.js";

const LONGEST_JSON = 20_000;
const PLAYERS = { image: "img", audio: "audio", video: "video" };

const isMedia = (item) => Object.hasOwn(PLAYERS, item?.$type);
const isBinary = (item) => typeof item?.$type === "string" && typeof item.data === "string";

// The value as JSON, in which a label stands for each piece of media or other binary data. The
// pieces follow it, under those labels.
export function valueElements(value) {
  const items = [value].flat();
  if (items.length && items.every(isMedia)) return items.map(player);
  const figures = [];
  const replacer = (_, item) => {
    if (!isBinary(item)) return item;
    const label = `[${item.$type} ${figures.length + 1}]`;
    const content = isMedia(item) ? player(item) : downloadLink(item);
    figures.push(make("figure", {}, make("figcaption", { className: "caption" }, label), content));
    return isMedia(item) ? label : { ...item, data: label };
  };
  const text = stringifyExactly(value, replacer, 2);
  const shown = text.length > LONGEST_JSON ? `${text.slice(0, LONGEST_JSON)}…` : text;
  return [make("pre", { tabIndex: 0 }, shown), ...figures];
}

function player({ $type: kind, format, data }) {
  const src = urlOf([fromBase64(data)], `${kind}/${format}`);
  return make(PLAYERS[kind], { src, controls: true, alt: "The image that the stage made" });
}

function downloadLink({ $type: kind, data }) {
  const bytes = fromBase64(data);
  const href = urlOf([bytes], "application/octet-stream");
  return make("a", { href, download: `${kind}.bin` }, `Download ${bytes.length.toLocaleString("en-US")} bytes`);
}
