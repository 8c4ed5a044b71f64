// A chart of bytes over time, with its axes, its tooltip and dragging to choose a window.

import { domainName } from "./data.js";
import { facts, hideTip, html, showTip, svg, swatch } from "./dom.js";
import { bytes, duration, largest } from "./format.js";
import { chosenMarks, markPins } from "./marks.js";
import { isEstimated } from "./scope.js";
import { corners } from "./series.js";
import { state } from "./state.js";

/** @typedef {import("./series.js").Span} Span */
/** @typedef {{name: string, colour: string, values: number[], first: number, shown?: boolean, process?: Process}} Curve */

export const PLOT = { height: 150, left: 62, right: 14, top: 28, bottom: 24 };

/** Round sizes from 0 to `most` or just above. @param {number} most */
function sizeTicks(most) {
  const unit = 1024 ** Math.max(0, Math.floor(Math.log2(most / 5) / 10));
  const step = unit * ([1, 2, 5, 10, 20, 50, 100, 200, 256, 512].find((it) => it * unit * 5 >= most) ?? 1024);
  return Array.from({ length: Math.ceil(most / step) + 1 }, (_, at) => at * step);
}

/** Round times within the span. @param {Span} span @param {number} room */
function timeTicks({ from, to }, room) {
  const fine = [1, 10, 100, 1e3, 1e4, 1e5].flatMap((power) => [power, 2 * power, 5 * power]);
  const seconds = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200];
  const least = (to - from) / Math.max(1, room);
  const step =
    [...fine, ...seconds.map((it) => it * 1e6)].find((it) => it >= least) ?? Math.ceil(least / 864e8) * 864e8;
  const first = Math.ceil(from / step);
  return { step, times: Array.from({ length: Math.floor(to / step) - first + 1 }, (_, at) => (first + at) * step) };
}

/**
 * @param {Curve[]} areas These are stacked. @param {Curve[]} lines @param {Span} span @param {number} width
 * @param {(span: Span) => void} zoom
 */
export function plot(areas, lines, span, width, zoom) {
  const { height, left, right, top, bottom } = PLOT;
  const columns = [...areas, ...lines][0].values.length;
  const levels = [new Array(columns).fill(0)];
  for (const { values } of areas) levels.push(values.map((value, at) => value + levels[levels.length - 1][at]));
  const sizes = sizeTicks(
    Math.max(
      1,
      largest([...levels, ...lines.map((line) => line.values)].flat(), (value) => value),
    ),
  );
  const x = (/** @type {number} */ time) => ((time - span.from) / (span.to - span.from)) * width;
  const y = (/** @type {number} */ size) => height * (1 - size / sizes[sizes.length - 1]);
  const outline = (/** @type {number[]} */ values, first = 0) => corners(values, width / columns, y, first);
  const { step, times } = timeTicks(span, width / 110);
  const marks = chosenMarks().filter(({ time }) => span.from <= time && time <= span.to);
  const cursor = svg("line", { class: "cursor", y2: height });
  const band = svg("rect", { class: "dragged", height });
  const timeAt = (/** @type {number} */ at) => span.from + (at / width) * (span.to - span.from);
  const pointer = (/** @type {MouseEvent} */ event) =>
    Math.min(width - 0.01, Math.max(0, event.clientX - chart.getBoundingClientRect().left - left));
  let pressed = NaN;

  const onpointerdown = (/** @type {PointerEvent} */ event) => {
    if (event.button !== 0) return;
    chart.setPointerCapture(event.pointerId);
    pressed = pointer(event);
  };
  const onpointerup = (/** @type {PointerEvent} */ event) => {
    const [from, to] = [pressed, pointer(event)].sort((a, b) => a - b);
    pressed = NaN;
    band.removeAttribute("width");
    if (to - from > 4 && timeAt(to) - timeAt(from) > 100) zoom({ from: timeAt(from), to: timeAt(to) });
  };
  const onmousemove = (/** @type {MouseEvent} */ event) => {
    const at = pointer(event);
    if (pressed >= 0) {
      band.setAttribute("x", String(Math.min(at, pressed)));
      band.setAttribute("width", String(Math.abs(at - pressed)));
    }
    const column = Math.floor((at / width) * columns);
    cursor.setAttribute("transform", `translate(${at})`);
    const curves = [...lines, ...areas.toReversed()].filter((it) => column >= it.first && it.values[column] > 0);
    const near = marks.filter((mark) => Math.abs(x(mark.time) - at) < 6);
    showTip(
      event,
      html("b", {}, duration(timeAt(at), step / 100)),
      facts(
        curves.map((it) => [
          html("span", {}, swatch(it.colour), it.name),
          (areas.includes(it) && isEstimated() ? "≈ " : "") + bytes(it.values[column]),
        ]),
      ),
      ...near.slice(0, 5).map((mark) => html("p", {}, mark.text)),
      near.length > 5 && html("p.muted", {}, `and ${near.length - 5} more`),
    );
  };
  const box = { width: left + width + right, height: top + height + bottom };
  const handlers = { onpointerdown, onpointerup, onmousemove, onmouseleave: hideTip };
  const chart = svg(
    "svg",
    { class: "chart", ...box, role: "img", "aria-label": `${domainName(state.domain)} over time`, ...handlers },
    svg(
      "g",
      { transform: `translate(${left} ${top})` },
      ...sizes.flatMap((size) => [
        svg("line", { class: "grid", x2: width, y1: y(size), y2: y(size) }),
        svg("text", { x: -8, y: y(size) + 4, "text-anchor": "end" }, bytes(size).replace(/\.0+ /, " ")),
      ]),
      ...times.map((time) =>
        svg("text", { x: x(time), y: height + 17, "text-anchor": "middle" }, duration(time, step)),
      ),
      ...areas.map(({ colour }, at) => {
        const points = [...outline(levels[at + 1]), ...outline(levels[at]).reverse()].join(" ");
        return svg("polygon", { class: "area", points, style: `fill:${colour}` });
      }),
      ...lines.map((it) =>
        svg("polyline", {
          class: "reference",
          points: outline(it.values, it.first).join(" "),
          style: `stroke:${it.colour}`,
        }),
      ),
      ...markPins(marks, x, width, height),
      band,
      cursor,
    ),
  );
  return chart;
}
