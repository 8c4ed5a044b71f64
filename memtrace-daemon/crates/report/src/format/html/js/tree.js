// The process tree at the side.

import { VIEWS, comparison, data, domainName, stateOf, totalOf } from "./data.js";
import { byId, fill, html, meter } from "./dom.js";
import { bytes, count, largest } from "./format.js";
import { ALL, redraw, state, update } from "./state.js";

/** Deeper generations are drawn at this depth. */
const MAX_INDENT = 6;

const listing = { limit: 200, filter: "" };

/** @param {Process} process */
function sizeOf(process) {
  return totalOf(process, state.domain)?.figures[state.view] ?? 0;
}

/** The largest of the processes that pass the filter, each under its nearest ancestor that is shown. */
function arrange() {
  const { processes } = data;
  const passes = (/** @type {Process} */ it) =>
    listing.filter === ""
      ? listing.limit === Infinity || !it.isPrelude
      : `${it.pid} ${it.name} ${it.command} ${it.labels.map(([, text]) => text)}`
          .toLowerCase()
          .includes(listing.filter);
  const ranked = processes.filter(passes).sort((a, b) => sizeOf(b) - sizeOf(a));
  const shown = new Set([...ranked.slice(0, listing.limit), processes[state.process]]);
  /** @type {number[][]} */
  const children = Array.from({ length: processes.length + 1 }, () => []);
  /** @type {number[]} */
  const anchors = [];
  processes.forEach((process, index) => {
    const anchor = process.parent === null ? processes.length : anchors[process.parent];
    anchors.push(shown.has(process) ? index : anchor);
    if (shown.has(process)) children[anchor].push(index);
  });
  const order = [];
  const pending = [{ index: processes.length, depth: -1 }];
  for (let next; (next = pending.pop());) {
    order.push(next);
    for (const index of children[next.index].reverse()) pending.push({ index, depth: next.depth + 1 });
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
    const ranOut = process.oomKilled || data.errors.some((error) => error.process === index);
    return treeButton(
      index,
      { title: process.command, style: `--depth:${Math.min(depth, MAX_INDENT)}` },
      html("span.name", {}, process.copies > 1 && html("span.tag", {}, `${process.copies}×`), process.name),
      html("span.size", {}, total ? (total.estimated ? "≈ " : "") + bytes(sizeOf(process)) : "–"),
      html(
        "span.state",
        {},
        ranOut && html("b.badge.errors", { title: "It ran out of memory" }, "OOM"),
        process.gaps.length > 0 && html("b.badge.gaps", { title: "Its figures have gaps" }, "!"),
        [process.labels.find(([name]) => name === "host")?.[1], process.pid, stateOf(process)]
          .filter(Boolean)
          .join(" · "),
      ),
      meter(sizeOf(process), most),
    );
  });
  const hidden = data.processes.length - order.length;
  const showAll = () => {
    listing.limit = Infinity;
    redraw(drawListing);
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
    hidden > 0 &&
      listing.filter === "" &&
      html("button.link", { onclick: showAll }, `Show ${count(hidden, "small one")}`),
    data.folded.processes > 0 &&
      html(
        "p.muted",
        {},
        `${count(data.folded.processes, "small process", "small processes")} ended and left only totals. See --keep-exited.`,
      ),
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
    data.processes.length > 12 && html("input", { ...filter, oninput }),
    html("div", { id: "listing" }),
  );
  drawListing();
  byId("processes").scrollTop = scrollTop;
}
