// The chosen domain over time, beside RSS and what the allocator has reserved.

import { PEAK, comparison, data, domainName, totalOf } from "./data.js";
import { byId, fill, html, swatch, titled } from "./dom.js";
import { count, largest, sum } from "./format.js";
import { processLink } from "./links.js";
import { PLOT, plot } from "./plot.js";
import { chosenProcesses, inScope, isEstimated } from "./scope.js";
import { sample, spanOf, tracksOf } from "./series.js";
import { redraw, state, update } from "./state.js";
import { hasWindow, windowChange } from "./window.js";

/** @typedef {import("./series.js").Span} Span */
/** @typedef {import("./plot.js").Curve} Curve */

const COLOURED_PROCESSES = 6;

/** The reference lines that the reader has switched on or off. @type {Map<string, boolean>} */
const switched = new Map();

/** Two fields that do by keyboard what a drag does. @param {Span} span */
function windowFields(span) {
  const times = [span.from, span.to];
  const fields = ["From", "To"].map((name, at) => {
    const onchange = (/** @type {Event} */ { target }) => {
      if (!(target instanceof HTMLInputElement)) return;
      const changed = times.with(at, target.valueAsNumber * 1e6);
      const isValid = changed[0] >= 0 && changed[0] < Math.min(changed[1], data.taken);
      target.setCustomValidity(isValid ? "" : "The window must begin inside the trace, and end after it begins");
      if (target.reportValidity()) update(windowChange(changed));
    };
    const attributes = { type: "number", step: "any", value: (times[at] / 1e6).toFixed(3), onchange, "data-key": name };
    return html("label", {}, name, html("input", attributes), "s");
  });
  return html("span.window", {}, ...fields);
}

/** The areas that are stacked: one for each of the largest processes. @param {Span} span @param {number} columns */
function areasOf(span, columns) {
  const peak = (/** @type {Process} */ process) => totalOf(process, state.domain)?.figures[PEAK] ?? 0;
  const tracks = tracksOf(chosenProcesses(), (process) => totalOf(process, state.domain)?.timeline);
  tracks.sort((a, b) => peak(b.process) - peak(a.process));
  const alone = tracks.length === 1;
  const coloured = tracks.filter(({ process }) => alone || !process.isMinor).slice(0, COLOURED_PROCESSES);
  coloured.sort((a, b) => a.process.started - b.process.started);
  /** @type {Curve[]} */
  const areas = coloured.map((track, place) => ({
    name: alone ? domainName(state.domain) : `${track.process.pid} ${track.process.name}`,
    colour: `var(--series-${place})`,
    values: sample([track], span, columns, alone),
    first: 0,
    process: track.process,
  }));
  const rest = tracks.filter((track) => !coloured.includes(track));
  const values = sample(rest, span, columns, false);
  return rest.length > 0
    ? [...areas, { name: count(rest.length, "other"), colour: "var(--series-rest)", values, first: 0 }]
    : areas;
}

/** @param {Span} span @param {number} columns */
function referencesOf(span, columns) {
  /** @type {Curve[]} */
  const lines = [];
  const pools = data.gpus.filter((pool) => pool.domain === state.domain && inScope(pool.process));
  const reserved = pools.flatMap((pool) => tracksOf([data.processes[pool.process]], () => pool.reservedTimeline));
  if (reserved.length > 0) {
    // It is known from the events that were kept.
    const known = largest(pools, (pool) => (pool.droppedEvents > 0 ? (pool.reservedTimeline?.start[0] ?? 0) : 0));
    const first = Math.max(0, Math.ceil(((known - span.from) / (span.to - span.from)) * columns));
    lines.push({
      name: "reserved",
      colour: "var(--reserved)",
      values: sample(reserved, span, columns),
      first,
      shown: true,
    });
  }
  const rss = tracksOf(chosenProcesses(), (process) => process.rss);
  if (rss.length > 0) {
    const name = rss.length > 1 ? "RSS, summed" : "RSS";
    lines.push({ name, colour: "var(--text)", values: sample(rss, span, columns), first: 0, shown: true });
  }
  return lines.map((line) => ({ ...line, shown: switched.get(line.name) ?? line.shown }));
}

export function drawTimeline() {
  const width = Math.max(120, byId("explorer").clientWidth - 32 - PLOT.left - PLOT.right);
  const span = hasWindow() ? { from: state.window[0], to: state.window[1] } : spanOf(chosenProcesses());
  const columns = Math.ceil(width / 2);
  const [areas, lines] = comparison ? [[], []] : [areasOf(span, columns), referencesOf(span, columns)];
  if (areas.length + lines.length === 0) return fill("timeline");
  const toggles = lines.map(({ name, colour, shown }) => {
    const onclick = () => {
      if (areas.length > 0) switched.set(name, !shown);
      redraw(drawTimeline);
    };
    const attributes = { onclick, "aria-pressed": shown, "data-key": `line ${name}`, title: "Show or hide" };
    return html("li", {}, html("button.toggle", attributes, html("i.dash", { style: `color:${colour}` }), name));
  });
  const keys = areas.map(({ name, colour, process }) =>
    html(
      "li",
      { title: name },
      swatch(colour),
      html("span.name", {}, process ? processLink(data.processes.indexOf(process), name) : name),
    ),
  );
  const summed = sum(chosenProcesses(), (process) => Number(process.rss !== null)) > 1;
  const remarks = [
    areas.length > 1 && "Stacked by process. Each shows its highest value in an interval, and those need not coincide.",
    summed && "Summed RSS counts a shared page once for each process.",
  ].filter(Boolean);
  const title = areas.length > 0 ? `${domainName(state.domain)} over time` : "RSS over time";
  fill(
    "timeline",
    titled(
      title,
      `${areas.length > 0 && isEstimated() ? "Estimated. " : ""}Drag to choose a window`,
      hasWindow() && windowFields(span),
      hasWindow()
        ? html("button.link", { onclick: () => update(windowChange([])), "data-key": "window" }, "Whole trace")
        : html(
            "button.link",
            { onclick: () => update(windowChange([span.from, span.to])), "data-key": "window" },
            "Type times",
          ),
      html("ul.legend", {}, ...toggles),
    ),
    plot(
      areas,
      lines.filter((line) => line.shown || areas.length === 0),
      span,
      width,
      ({ from, to }) => update(windowChange([from, to])),
    ),
    areas.length > 1 && html("ul.legend", {}, ...keys),
    remarks.length > 0 && html("p.caption", {}, remarks.join(" ")),
  );
}
