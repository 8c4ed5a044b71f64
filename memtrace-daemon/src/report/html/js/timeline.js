// The chosen domain over time, beside RSS and what the allocator has reserved.

import { PEAK, comparison, data, domainName, totalOf } from "./data.js";
import { byId, facts, fill, hideTip, html, showTip, svg, swatch, titled } from "./dom.js";
import { bytes, count, duration, largest, sum } from "./format.js";
import { chosenMarks, markPins } from "./marks.js";
import { chosenProcesses, inScope, roughly } from "./scope.js";
import { corners, sample, spanOf, tracksOf } from "./series.js";
import { redraw, state } from "./state.js";

/** @typedef {import("./series.js").Span} Span */
/** @typedef {{name: string, colour: string, values: number[], first: number, shown?: boolean}} Curve */

const PLOT = { height: 150, left: 62, right: 14, top: 28, bottom: 24 };
const COLOURED_PROCESSES = 6;

/** The reference lines that the reader has switched on or off. @type {Map<string, boolean>} */
const switched = new Map();

/** The areas that are stacked: one for each of the largest processes. @param {Span} span @param {number} columns */
function areasOf(span, columns) {
  const peak = (/** @type {Process} */ process) => totalOf(process, state.domain)?.figures[PEAK] ?? 0;
  const tracks = tracksOf(chosenProcesses(), (process) => totalOf(process, state.domain)?.timeline);
  tracks.sort((a, b) => peak(b.process) - peak(a.process));
  const alone = tracks.length === 1;
  /** @type {Curve[]} */
  const areas = tracks.slice(0, COLOURED_PROCESSES).map((track, place) => ({
    name: alone ? domainName(state.domain) : `${track.process.pid} ${track.process.name}`,
    colour: `var(--series-${place})`,
    values: sample([track], span, columns, alone),
    first: 0,
  }));
  const rest = tracks.slice(COLOURED_PROCESSES);
  const values = sample(rest, span, columns, false);
  return rest.length > 0 ? [...areas, { name: count(rest.length, "other"), colour: "var(--series-rest)", values, first: 0 }] : areas;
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
    lines.push({ name: "reserved", colour: "var(--reserved)", values: sample(reserved, span, columns), first, shown: true });
  }
  const rss = tracksOf(chosenProcesses(), (process) => process.rss);
  if (rss.length > 0) {
    const name = rss.length > 1 ? "RSS, summed" : "RSS";
    lines.push({ name, colour: "var(--text)", values: sample(rss, span, columns), first: 0, shown: true });
  }
  return lines.map((line) => ({ ...line, shown: switched.get(line.name) ?? line.shown }));
}

/** Round sizes from 0 to `most` or just above. @param {number} most */
function sizeTicks(most) {
  const unit = 1024 ** Math.max(0, Math.floor(Math.log2(most / 4) / 10));
  const step = unit * ([1, 2, 5, 10, 20, 50, 100, 200, 256, 512].find((it) => it * unit * 4 >= most) ?? 1024);
  return Array.from({ length: Math.ceil(most / step) + 1 }, (_, at) => at * step);
}

/** Round times within the span. @param {Span} span @param {number} room */
function timeTicks({ from, to }, room) {
  const fine = [1, 10, 100, 1e3, 1e4, 1e5].flatMap((power) => [power, 2 * power, 5 * power]);
  const seconds = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200];
  const least = (to - from) / Math.max(1, room);
  const step = [...fine, ...seconds.map((it) => it * 1e6)].find((it) => it >= least) ?? Math.ceil(least / 864e8) * 864e8;
  const first = Math.ceil(from / step);
  return { step, times: Array.from({ length: Math.floor(to / step) - first + 1 }, (_, at) => (first + at) * step) };
}

/** @param {Curve[]} areas @param {Curve[]} lines @param {Span} span @param {number} width */
function plot(areas, lines, span, width) {
  const { height, left, right, top, bottom } = PLOT;
  const columns = [...areas, ...lines][0].values.length;
  const levels = [new Array(columns).fill(0)];
  for (const { values } of areas) levels.push(values.map((value, at) => value + levels[levels.length - 1][at]));
  const sizes = sizeTicks(Math.max(1, largest([...levels, ...lines.map((line) => line.values)].flat(), (value) => value)));
  const x = (/** @type {number} */ time) => ((time - span.from) / (span.to - span.from)) * width;
  const y = (/** @type {number} */ size) => height * (1 - size / sizes[sizes.length - 1]);
  const outline = (/** @type {number[]} */ values, first = 0) => corners(values, width / columns, y, first);
  const { step, times } = timeTicks(span, width / 110);
  const marks = chosenMarks();
  const cursor = svg("line", { class: "cursor", y2: height });

  const onmousemove = (/** @type {MouseEvent} */ event) => {
    const at = Math.min(width - 0.01, Math.max(0, event.clientX - chart.getBoundingClientRect().left - left));
    const column = Math.floor((at / width) * columns);
    cursor.setAttribute("transform", `translate(${at})`);
    const curves = [...lines, ...areas.toReversed()].filter((it) => column >= it.first && it.values[column] > 0);
    const near = marks.filter((mark) => Math.abs(x(mark.time) - at) < 6);
    showTip(
      event,
      html("b", {}, duration(span.from + (at / width) * (span.to - span.from), step / 100)),
      facts(curves.map((it) => [html("span", {}, swatch(it.colour), it.name), (areas.includes(it) ? roughly() : "") + bytes(it.values[column])])),
      ...near.slice(0, 5).map((mark) => html("p", {}, mark.text)),
      near.length > 5 && html("p.muted", {}, `and ${near.length - 5} more`),
    );
  };
  const box = { width: left + width + right, height: top + height + bottom };
  const chart = svg(
    "svg",
    { class: "chart", ...box, role: "img", "aria-label": `${domainName(state.domain)} over time`, onmousemove, onmouseleave: hideTip },
    svg(
      "g",
      { transform: `translate(${left} ${top})` },
      ...sizes.flatMap((size) => [
        svg("line", { class: "grid", x2: width, y1: y(size), y2: y(size) }),
        svg("text", { x: -8, y: y(size) + 4, "text-anchor": "end" }, bytes(size).replace(/\.0+ /, " ")),
      ]),
      ...times.map((time) => svg("text", { x: x(time), y: height + 17, "text-anchor": "middle" }, duration(time, step))),
      ...areas.map(({ colour }, at) => {
        const points = [...outline(levels[at + 1]), ...outline(levels[at]).reverse()].join(" ");
        return svg("polygon", { class: "area", points, style: `fill:${colour}` });
      }),
      ...lines.map((it) => svg("polyline", { class: "reference", points: outline(it.values, it.first).join(" "), style: `stroke:${it.colour}` })),
      ...markPins(marks, x, width, height),
      cursor,
    ),
  );
  return chart;
}

export function drawTimeline() {
  const width = Math.max(120, byId("explorer").clientWidth - 32 - PLOT.left - PLOT.right);
  const [span, columns] = [spanOf(chosenProcesses()), Math.ceil(width / 2)];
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
  const keys = areas.map(({ name, colour }) => html("li", { title: name }, swatch(colour), html("span.name", {}, name)));
  const summed = sum(chosenProcesses(), (process) => Number(process.rss !== null)) > 1;
  const remarks = [
    areas.length > 1 && "Stacked by process. Each shows its highest value in an interval, and those need not coincide.",
    summed && "Summed RSS counts a shared page once for each process.",
  ].filter(Boolean);
  const title = areas.length > 0 ? `${domainName(state.domain)} over time` : "RSS over time";
  fill(
    "timeline",
    titled(title, areas.length > 0 && roughly() ? "estimated" : "", html("ul.legend", {}, ...toggles)),
    plot(areas, lines.filter((line) => line.shown || areas.length === 0), span, width),
    areas.length > 1 && html("ul.legend", {}, ...keys),
    remarks.length > 0 && html("p.caption", {}, remarks.join(" ")),
  );
}
