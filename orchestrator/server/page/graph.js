// The pipeline's stages, in levels from the prompt down, with their figures.

import { $, badge, make, write } from "./dom.js";

const LOAD_WINDOW_MS = 10_000;

let drawn = "";
let cards = new Map();
let edges = [];
let history = [];

new ResizeObserver(drawEdges).observe($("stages"));

export function showGraph(name, model) {
  const stages = model.stages.map((stage) => ({ sources: null, ...stage }));
  const form = JSON.stringify([name, stages.map((stage) => [stage.name, stage.sources])]);
  if (form !== drawn) layOut(stages);
  drawn = form;
  const now = performance.now();
  history = [...history.filter((past) => now - past.at < LOAD_WINDOW_MS), { at: now, stages }];
  write($("in-flight"), model.in_flight ?? "–");
  write($("open"), model.sessions?.open ?? "–");
  write($("waiting"), model.sessions?.waiting ?? "–");
  stages.forEach((stage, position) => fill(cards.get(stage.stage_id), stage, load(position)));
  drawEdges();
}

// The share of the last seconds in which the stage's replicas were working.
function load(position) {
  const [first, last] = [history[0], history.at(-1)];
  const [before, after] = [first, last].map((each) => each.stages[position].metrics);
  if (!before || !after || first === last) return 0;
  const share = (after.busy_s - before.busy_s) / ((last.at - first.at) / 1000) / after.replicas;
  // Busy time is reported when a call ends, so a long call shows only as running.
  const stuck = history.filter(({ stages }) => {
    const then = stages[position].metrics;
    return then.running && then.busy_s === after.busy_s;
  });
  const unreported = Math.min(after.running / after.replicas, 1) * (stuck.length / history.length);
  return Math.min(Math.max(share + unreported, 0), 1);
}

function layOut(stages) {
  const byId = new Map(stages.map((stage) => [stage.stage_id, stage]));
  const depths = new Map();
  const depth = (id) => {
    const sources = byId.get(id).sources ?? [];
    if (!depths.has(id)) depths.set(id, Math.max(-1, ...sources.map(depth)) + 1);
    return depths.get(id);
  };
  const levels = [];
  [cards, edges, history] = [new Map(), [], []];
  stages.forEach((stage, position) => {
    const card = $("stage-card").content.firstElementChild.cloneNode(true);
    const names = stage.sources?.map((id) => byId.get(id).name).join(", ");
    write(card.querySelector("h3"), stage.name);
    write(card.querySelector(".gives"), stage.final ? (stage.type ?? "output") : "");
    write(card.querySelector(".reads"), stage.sources ? `reads ${names || "the prompt"}` : "");
    cards.set(stage.stage_id, card);
    edges.push(...(stage.sources ?? []).map((source) => [source, stage.stage_id]));
    // While the pipeline loads, only its stages' names are known.
    const level = stage.sources ? depth(stage.stage_id) : position;
    (levels[level] ??= make("div", { className: "level" })).append(card);
  });
  $("stages").replaceChildren(...levels);
}

function fill(card, stage, share) {
  const cell = (name) => card.querySelector(`.${name}`);
  const figures = stage.metrics;
  const working = stage.status === "ready" && figures?.running > 0;
  card.classList.toggle("active", working);
  badge(cell("badge"), working ? "working" : stage.status);
  write(cell("queue"), stage.queued ?? "–");
  write(cell("load"), figures ? `${Math.round(100 * share)}%` : "–");
  write(cell("replicas"), figures ? `${readyReplicas(stage)} of ${figures.replicas}` : "–");
  write(cell("restarts"), figures?.restarts ?? "–");
  cell("restarts").classList.toggle("warn", figures?.restarts > 0);
  cell("bar").firstElementChild.style.width = `${100 * share}%`;
}

// `workers` has an entry for each rank of a replica.
function readyReplicas({ workers, metrics }) {
  const ready = workers.filter((worker) => worker.state === "ready");
  return Math.round((ready.length * metrics.replicas) / (workers.length || 1));
}

function drawEdges() {
  const paths = edges.map(([source, reader]) => {
    const [from, to] = [cards.get(source), cards.get(reader)];
    const [x1, y1] = [from.offsetLeft + from.offsetWidth / 2, from.offsetTop + from.offsetHeight];
    const [x2, y2] = [to.offsetLeft + to.offsetWidth / 2, to.offsetTop - 2];
    const path = document.createElementNS($("edges").namespaceURI, "path");
    // An edge that passes a level goes round it.
    const passes = from.parentElement.nextElementSibling !== to.parentElement;
    const detour = passes ? `V${y1 + 8}H-10V${y2 - 14}H${x2}` : `V${y1 + 14}H${x2}`;
    path.setAttribute("d", `M${x1} ${y1}${detour}V${y2}m-4 -5l4 5l4 -5`);
    path.classList.toggle("active", to.classList.contains("active"));
    return path;
  });
  $("edges").replaceChildren(...paths);
}
