// The controls. A session is joined with the first prompt, so a watcher takes nobody's slot.

import { $, badge, make, write } from "./dom.js";
import { showGraph } from "./graph.js";
import { Turn, endFilms, note, showVideo } from "./log.js";
import { Session } from "./session.js";
import { hush, openMicrophone, speaker, wakeSound } from "./sound.js";

const POLL_MS = 1000;

let key = "";
let models = {};
let session = null;
let turn = null; // From a prompt until its end.
let microphone = null;
let position = 0;
let stopped = false;
let files = [];
let pollTimer;

// The server's state.

async function poll() {
  const asked = key;
  let status = null;
  let refused = false;
  try {
    const response = await fetch("status", { headers: key ? { authorization: `Bearer ${key}` } : {} });
    refused = response.status === 401;
    if (response.ok) status = await response.json();
  } catch {
    // Shown as unreachable.
  }
  if (asked !== key) return;
  clearTimeout(pollTimer);
  if (refused) return askForKey();
  pollTimer = setTimeout(poll, POLL_MS);
  if (status) showStatus(status);
  else badge($("health"), "unreachable");
}

function askForKey() {
  write($("name"), "Sign in");
  write($("refusal"), key ? "That key is wrong." : "");
  document.querySelector("main").hidden = $("model").hidden = $("health").hidden = true;
  $("login").hidden = false;
  $("key").select();
}

function showStatus(status) {
  const names = Object.keys(status.models);
  if (names.join("\n") !== Object.keys(models).join("\n")) {
    $("model").replaceChildren(...names.map((name) => new Option(name, name)));
  }
  models = status.models;
  $("login").hidden = true;
  $("model").hidden = names.length < 2;
  const main = document.querySelector("main");
  const isFirst = main.hidden;
  main.hidden = false;
  if (isFirst) $("prompt").focus();
  showModel();
  if (status.status === "draining") badge($("health"), "draining");
}

function showModel() {
  const name = $("model").value;
  document.title = `${name} · omni-run`;
  write($("name"), name);
  badge($("health"), models[name].status);
  $("prompt").placeholder = models[name].needs_sound
    ? "This pipeline listens: press Speak, or attach a sound file"
    : "Type a prompt, and press Enter";
  showGraph(name, models[name]);
}

function stageName(id) {
  return models[$("model").value].stages.find((stage) => stage.stage_id === id)?.name ?? `${id}`;
}

// The session.

function refresh() {
  const waiting = position ? `Waiting for a slot: number ${position} in the queue` : "Joining…";
  const working = microphone ? "Listening…" : turn ? "Working…" : "Joined";
  const state = session?.seated ? working : waiting;
  write($("state"), session ? state : "Starts with your next prompt");
  $("send").disabled = $("reset").disabled = Boolean(turn);
  $("reset").disabled ||= !session?.seated;
  $("leave").disabled = !session;
  $("stop").disabled = !turn && !speaker.isBusy();
  $("speak").disabled = Boolean(turn) && !microphone;
  $("speak").ariaPressed = String(Boolean(microphone));
  write($("speak"), microphone ? "Finish" : "Speak");
}

function onMessage(message, awaited) {
  if ("stage_id" in message) {
    turn?.show(message);
    showVideo(message);
    return;
  }
  if (message.type === "queued") position = message.position;
  if (message.type === "reset") note("Started over");
  if (message.type === "error" && !awaited) complain(message.error.message);
  if (message.type === "closed") {
    [session, position] = [null, 0];
    endFilms();
    const why = message.error && !awaited ? ` ${message.error.message}` : "";
    note(`The session has ended.${why}`);
  }
  refresh();
}

async function join() {
  const joining = (session = new Session($("model").value, key, onMessage));
  refresh();
  try {
    await joining.expect("joined");
  } catch (error) {
    joining.abandon();
    throw error;
  }
}

async function run(spoken) {
  const text = $("prompt").value.trim();
  if (turn || !(text || spoken || files.length)) return;
  const step = { type: "step", ...(text && { prompt: text }) };
  try {
    step.sampling_params_list = JSON.parse($("parameters").value.trim() || "null");
  } catch (error) {
    return complain(`The parameters are not JSON: ${error.message}`);
  }
  const attached = files;
  const asked = [text, ...attached.map((file) => `[${file.name}]`), spoken && "[spoken]"];
  [turn, stopped] = [new Turn(asked.filter(Boolean).join(" "), stageName), false];
  $("prompt").value = "";
  attach([]);
  complain("");
  wakeSound();
  hush();
  refresh();
  const error = await perform(step, attached, spoken).catch((failure) => failure);
  if (error && error.code !== "aborted" && !$("prompt").value && !files.length) {
    $("prompt").value = text; // So that it can be mended and sent again.
    attach(attached);
  }
  turn.end(error);
  turn = microphone = null;
  refresh();
}

// Resolves with the step's error, or null.
async function perform(step, attached, spoken) {
  const device = spoken ? await openMicrophone() : null;
  try {
    if (!session && !stopped) await join();
    const own = session;
    step.uploads = [];
    for (const file of stopped || !own ? [] : attached) {
      const name = `file${step.uploads.length}`;
      const upload = { type: "upload", name, kind: kindOf(file), data: await base64Of(file) };
      await own.ask(upload, "uploaded");
      step.uploads.push(name);
    }
    if (stopped || !own) return { code: "aborted" };
    const done = own.ask({ ...step, microphone: device && { sample_rate: device.rate } }, "done");
    device?.start((sound) => own.send(sound));
    microphone = device;
    refresh();
    return (await done).error;
  } finally {
    device?.stop();
  }
}

function finishSpeaking() {
  microphone.stop();
  microphone = null;
  session.send({ type: "end_input" });
  refresh();
}

function complain(text) {
  write($("problem"), text);
  $("problem").hidden = !text;
}

// Attachments.

const kindOf = (file) => file.type.split("/")[0];

function base64Of(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.slice(reader.result.lastIndexOf(",") + 1));
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

function attach(chosen) {
  files = chosen.filter((file) => ["image", "audio", "video"].includes(kindOf(file)));
  if (files.length < chosen.length) complain("Only images, sound and video can be attached.");
  const chips = files.map((file) => {
    const onclick = () => attach(files.filter((other) => other !== file));
    const ariaLabel = `Remove ${file.name}`;
    return make("button", { type: "button", ariaLabel, onclick }, `${file.name} ×`);
  });
  $("attached").replaceChildren(...chips);
}

// Controls.

$("login").onsubmit = (event) => {
  event.preventDefault();
  key = $("key").value.trim();
  if (/^[!-~]+$/.test(key)) poll();
  else write($("refusal"), "A key is ASCII, with no spaces.");
};
$("composer").onsubmit = (event) => {
  event.preventDefault();
  run(false);
};
$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  run(false);
};
$("speak").onclick = () => (microphone ? finishSpeaking() : run(true));
$("stop").onclick = () => {
  stopped = true;
  hush();
  if (session?.seated) session.send({ type: "interrupt" });
  else session?.abandon();
};
$("reset").onclick = () => {
  hush();
  session.send({ type: "reset" });
};
$("leave").onclick = () => {
  stopped = true;
  hush();
  if (session.seated) session.send({ type: "leave" });
  else session.abandon();
};
$("model").onchange = () => {
  stopped = true;
  hush();
  session?.abandon();
  showModel();
};
$("attach").onclick = () => $("files").click();
$("files").onchange = () => {
  attach([...files, ...$("files").files]);
  $("files").value = "";
};
$("tune").onclick = () => {
  $("parameters").hidden = !$("parameters").hidden;
  $("tune").ariaExpanded = String(!$("parameters").hidden);
};
speaker.onQuiet = refresh;

refresh();
poll();
