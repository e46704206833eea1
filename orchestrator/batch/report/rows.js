// One result: its prompt beside its outputs.

const FOLDED_CHARACTERS = 900, FOLDED_LINES = 14, SMALL_IMAGE = 128;
const MOST_MARKS = 200;

function marked(text, pattern) {
  if (!pattern) return [text];
  const pieces = text.split(pattern), kept = pieces.splice(0, 2 * MOST_MARKS);
  return [...kept.map((piece, n) => (n % 2 ? el("mark", {}, piece) : piece)), pieces.join("")];
}

function textBlock({ text = "", code, cut }, pattern) {
  const body = el(code ? "div.text.code" : "div.text", { dir: "auto" }, marked(text, pattern));
  const parts = [text || cut ? body : el("div.aside", {}, "empty")];
  if (text.length > FOLDED_CHARACTERS || text.split("\n").length > FOLDED_LINES) {
    const button = el("button.link", { type: "button" });
    const fold = (folded) => (button.textContent = body.classList.toggle("folded", folded) ? "Show all" : "Show less");
    button.onclick = () => fold();
    fold(!body.querySelector("mark"));
    parts.push(button);
  }
  if (cut) parts.push(el("div.aside", {}, `${plural(cut, "more character")} in results.jsonl`));
  return parts;
}

// The writer gives `file` only for names of omni-run's own, whose folder is their kind.
function fileBlock({ file }) {
  const link = el("a.file", { href: file }, file), kind = file.split("/")[0];
  if (!["audio", "image", "video"].includes(kind)) return [link];
  const media = kind === "image"
    ? el("img", { loading: "lazy", alt: file })
    : el(kind, { controls: true, preload: "metadata" });
  const holder = kind === "image" ? el("a.picture", { href: file }, media) : media;
  media.onerror = () => holder.replaceWith(el("div.aside", {}, "This file is missing, or the browser can't open it."));
  media.onload = () => media.classList.toggle("small", Math.max(media.naturalWidth, media.naturalHeight) < SMALL_IMAGE);
  media.src = file;
  return [holder, link];
}

function partBlock(part, pattern, heading) {
  const body = part.file ? fileBlock(part) : textBlock(part, pattern);
  const tile = /^(image|video)\//.test(part.file ?? "");
  return [heading && el("h4", {}, heading), el(tile ? "div.part.tile" : "div.part", {}, body)];
}

// Why a prompt failed or was dropped, and in which stage.
function endingBlock(tag, part, title, pattern) {
  const where = part.stage !== undefined && ` in ${stageName(part.stage)}`;
  const head = el("div.cause", {}, el("strong", {}, marked(title, pattern)), where);
  return el(tag, {}, head, textBlock(part, pattern));
}

function outputBlocks({ outputs = [], error, dropped, more }, pattern) {
  const blocks = outputs.flatMap((part, n) => {
    const named = (run.stages.length > 1 || part.kept) && part.stage !== undefined && part.stage !== outputs[n - 1]?.stage;
    return partBlock(part, pattern, named && stageName(part.stage) + (part.kept ? " (kept)" : ""));
  });
  if (error) blocks.push(endingBlock("div.part.error", error, error.label ?? "", pattern));
  if (dropped) blocks.push(endingBlock("div.part.dropped", dropped, "Dropped", pattern));
  if (more) blocks.push(el("div.part.aside", {}, `${number(more)} more in results.jsonl`));
  return blocks;
}

function rowBlock(row, pattern) {
  const extras = (row.extra ?? []).map((part) =>
    el("div", {}, el("dt", { dir: "auto" }, marked(part.label ?? "", pattern)), el("dd", {}, textBlock(part, pattern))),
  );
  const head = el("div.head", {},
    el("h3", { dir: "auto" }, marked(row.id, pattern)),
    row.id !== String(row.index) && el("div.index", {}, `#${row.index}`),
    rowTimes(row),
  );
  const prompt = el("div.prompt", {},
    row.prompt.flatMap((part) => partBlock(part, pattern, part.label)),
    extras.length > 0 && el("dl.extra", {}, extras),
  );
  return el(row.error ? "article.failed" : "article", {}, head, prompt, el("div.outputs", {}, outputBlocks(row, pattern)));
}
