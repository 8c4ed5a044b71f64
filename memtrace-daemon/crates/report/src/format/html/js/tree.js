// The process tree at the side.

import { ALL, VIEWS, comparison, data, domainName, ranOut, stateOf, totalOf } from "./data.js";
import { byId, fill, html, meter } from "./dom.js";
import { bytes, count, largest } from "./format.js";
import { rove, upAndDown } from "./keys.js";
import { redraw, state, update } from "./state.js";

/** Deeper generations are drawn at this depth. */
const MAX_INDENT = 6;

const listing = { limit: 200, filter: "", showsMinor: false };

/** Each process's place among all: those that ran out of memory, then those with a finding, then the largest. */
function rankProcesses() {
  const named = new Set(data.findings.flatMap((finding) => finding.processes));
  const urgency = data.processes.map((_, index) => (ranOut(index) ? 2 : Number(named.has(index))));
  const order = [...data.processes.keys()].sort(
    (a, b) => urgency[b] - urgency[a] || data.processes[b].size - data.processes[a].size,
  );
  const places = new Array(order.length);
  order.forEach((index, place) => (places[index] = place));
  return /** @type {number[]} */ (places);
}

const processRanks = rankProcesses();

/** The best rank of each process and its descendants. Parents come before their children in the data. */
const familyRanks = [...processRanks];
for (const [index, { parent }] of [...data.processes.entries()].reverse()) {
  if (parent !== null) familyRanks[parent] = Math.min(familyRanks[parent], familyRanks[index]);
}

/** @param {Process} process */
function sizeOf(process) {
  return totalOf(process, state.domain)?.figures[state.view] ?? 0;
}

/** @param {Process} process */
function isListed({ pid, name, command, labels, isPrelude, isMinor }) {
  if (listing.filter !== "")
    return `${pid} ${name} ${command} ${labels.map(([, text]) => text)}`.toLowerCase().includes(listing.filter);
  return isPrelude ? listing.limit === Infinity : listing.showsMinor || !isMinor;
}

/** The listed processes, each under its nearest ancestor that is shown. The branch that matters most comes first. */
function arrange() {
  const { processes } = data;
  const ranked = [...processes.keys()].filter((index) => isListed(processes[index]));
  ranked.sort((a, b) => processRanks[a] - processRanks[b]);
  const shown = new Set([...ranked.slice(0, listing.limit), state.process]);
  /** @type {number[][]} */
  const children = Array.from({ length: processes.length + 1 }, () => []);
  /** @type {number[]} */
  const anchors = [];
  processes.forEach((process, index) => {
    const anchor = process.parent === null ? processes.length : anchors[process.parent];
    anchors.push(shown.has(index) ? index : anchor);
    if (shown.has(index)) children[anchor].push(index);
  });
  const order = [];
  const pending = [{ index: processes.length, depth: -1 }];
  for (let next; (next = pending.pop());) {
    order.push(next);
    const lastFirst = children[next.index].sort((a, b) => familyRanks[b] - familyRanks[a]);
    for (const index of lastFirst) pending.push({ index, depth: next.depth + 1 });
  }
  return order.slice(1);
}

/** @param {number} index @param {import("./dom.js").Attributes} more @param {import("./dom.js").Child[]} children */
function treeButton(index, more, ...children) {
  const attributes = { "aria-pressed": state.process === index, "data-key": `process ${index}`, ...more };
  return html("button.process", { ...attributes, onclick: () => update({ process: index }) }, ...children);
}

function drawListing() {
  const order = arrange();
  const most = largest(data.processes, sizeOf);
  const items = order.map(({ index, depth }) => {
    const process = data.processes[index];
    const total = totalOf(process, state.domain);
    return treeButton(
      index,
      { title: process.command, style: `--depth:${Math.min(depth, MAX_INDENT)}` },
      html("span.name", {}, process.copies > 1 && html("span.tag", {}, `${process.copies}×`), process.name),
      html("span.size", {}, total ? (total.estimated ? "≈ " : "") + bytes(sizeOf(process)) : "–"),
      html(
        "span.state",
        {},
        ranOut(index) && html("b.badge.errors", { title: "It ran out of memory" }, "OOM"),
        process.hasGaps && html("b.badge.gaps", { title: "Its figures have gaps" }, "!"),
        [process.labels.find(([name]) => name === "host")?.[1], process.pid, stateOf(process)]
          .filter(Boolean)
          .join(" · "),
      ),
      meter(sizeOf(process), most),
    );
  });
  const listed = new Set(order.map(({ index }) => index));
  const isFolded = (/** @type {Process} */ it) => it.isMinor && !it.isPrelude && !listing.showsMinor;
  const hidden = data.processes.filter((process, index) => !listed.has(index) && !isFolded(process)).length;
  /** @param {Partial<typeof listing>} change */
  const changeListing = (change) => {
    Object.assign(listing, change);
    redraw(drawListing);
  };
  const showAll = () => changeListing({ limit: Infinity, showsMinor: true });
  const toggle = {
    "aria-expanded": listing.showsMinor,
    "data-key": "minor",
    onclick: () => changeListing({ showsMinor: !listing.showsMinor }),
  };
  fill(
    "listing",
    treeButton(
      ALL,
      {},
      html("span.name", {}, "All processes"),
      html("span.size.muted", {}, String(data.processes.length)),
    ),
    html("div", {}, ...items),
    listing.filter === "" && data.minorLine !== null && html("button.minor", toggle, data.minorLine),
    // The moments between forks and execs are offered only once the wrappers that made most of them are shown.
    hidden > 0 &&
      listing.filter === "" &&
      (data.minorLine === null || listing.showsMinor || order.length >= listing.limit) &&
      html("button.link", { onclick: showAll }, `Show ${count(hidden, "small one")}`),
    data.folded.processes > 0 &&
      html(
        "p.muted",
        {},
        `${count(data.folded.processes, "small process", "small processes")} ended and left only totals. See --keep-exited.`,
      ),
  );
  const buttons = [...byId("listing").querySelectorAll("button")];
  rove(
    buttons,
    buttons.find((it) => it.getAttribute("aria-pressed") === "true"),
    upAndDown(buttons),
  );
}

export function drawTree() {
  if (comparison) return fill("processes");
  const oninput = (/** @type {{target: HTMLInputElement}} */ event) => {
    listing.filter = event.target.value.trim().toLowerCase();
    drawListing();
  };
  const filter = {
    type: "search",
    placeholder: "Filter processes",
    "aria-label": "Filter processes",
    value: listing.filter,
  };
  const measure = data.domains.length > 0 && `${VIEWS[state.view].name.toLowerCase()} · ${domainName(state.domain)}`;
  const { scrollTop } = byId("processes");
  fill(
    "processes",
    html("div.title", {}, html("h2", {}, "Processes"), html("span.muted", {}, measure)),
    data.processes.length > 12 && html("input", { ...filter, oninput, "data-key": "filter" }),
    html("div", { id: "listing" }),
  );
  drawListing();
  byId("processes").scrollTop = scrollTop;
}
