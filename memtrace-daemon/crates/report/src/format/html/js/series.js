// Turning timelines into values for each column of a chart.

import { data } from "./data.js";
import { svg } from "./dom.js";
import { largest } from "./format.js";

/** @typedef {{from: number, to: number}} Span */
/** @typedef {{series: Series, process: Process}} Track */

/** From the first start to the last end. @param {Process[]} processes @returns {Span} */
export function spanOf(processes) {
  const to = largest(processes, (process) => process.ended ?? data.taken);
  const from = processes.reduce((first, process) => Math.min(first, Math.max(process.started, data.began)), to);
  return { from, to: Math.max(to, from + 1) };
}

/** @param {Process[]} processes @param {(process: Process) => Series | null | undefined} pick @returns {Track[]} */
export function tracksOf(processes, pick) {
  return processes.flatMap((process) => {
    const series = pick(process);
    return series ? [{ series, process }] : [];
  });
}

/**
 * The sum of the tracks in each column. A process counts only while it runs.
 *
 * A track that is alone shows its highest value in each column. Among others it is read at the column's middle,
 * or processes that never ran at the same time would be added up.
 * @param {Track[]} tracks @param {Span} span @param {number} columns
 */
export function sample(tracks, span, columns, alone = tracks.length === 1) {
  const values = new Array(columns).fill(0);
  const step = (span.to - span.from) / columns;
  for (const { series, process } of tracks) {
    const { start, max, end, width } = series;
    for (let column = 0, next = 0; column < columns; column++) {
      const from = span.from + (column + (alone ? 0 : 0.5)) * step;
      const to = alone ? from + step : from;
      if (to < process.started || from > (process.ended ?? Infinity)) continue;
      while (next < start.length && start[next] + width < from) next++;
      let value = next > 0 && !(start[next] <= from) ? end[next - 1] : 0;
      for (let at = next; start[at] <= to; at++) value = Math.max(value, max[at]);
      values[column] += value;
    }
  }
  return /** @type {number[]} */ (values);
}

/** The corners of a line of steps. @param {number[]} values @param {number} step @param {(value: number) => number} y */
export function corners(values, step, y, first = 0) {
  return values.flatMap((value, column) => {
    const at = (/** @type {number} */ edge) => `${(edge * step).toFixed(1)},${y(value).toFixed(1)}`;
    if (column < first) return [];
    return [
      ...(column === first || values[column - 1] !== value ? [at(column)] : []),
      ...(values[column + 1] !== value ? [at(column + 1)] : []),
    ];
  });
}

/** A small chart with no axes. @param {number[]} values */
export function sparkline(values) {
  const top = largest(values, (value) => value) || 1;
  const line = values.map((value, at) => `${at},${(19 - (18 * value) / top).toFixed(1)}`).join(" ");
  const right = values.length - 1;
  return svg(
    "svg",
    { class: "spark", viewBox: `0 0 ${right} 20`, preserveAspectRatio: "none", "aria-hidden": true },
    svg("polygon", { points: `0,20 ${line} ${right},20` }),
    svg("polyline", { points: line }),
  );
}
