"use strict";
// The run's data, and how elements and figures are made. Strings only ever become text nodes.

const $ = (selector) => document.querySelector(selector);
const run = JSON.parse($("#run").textContent);

function el(tagAndClasses, properties = {}, ...children) {
  const [tag, ...classes] = tagAndClasses.split(".");
  const node = Object.assign(document.createElement(tag), properties);
  node.classList.add(...classes);
  node.append(...children.flat().filter(Boolean));
  return node;
}

function sized(node, side, fraction) {
  node.style[side] = `${100 * fraction}%`;
  return node;
}

const number = (value) => value.toLocaleString("en-US");
const figure = (value) => value.toLocaleString("en-US", { maximumSignificantDigits: 3 });
const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

function duration(ms) {
  if (ms < 999.5) return `${figure(ms < 1 ? +ms.toFixed(2) : ms)} ms`;
  if (ms < 120e3) return `${figure(ms / 1e3)} s`;
  return ms < 7200e3 ? `${figure(ms / 60e3)} min` : `${figure(ms / 3600e3)} h`;
}

const stageNames = new Map(run.stages.map((stage) => [stage.stage_id, stage.name]));
const stageName = (id) => stageNames.get(id) || `stage ${id}`;
