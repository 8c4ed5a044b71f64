// The figures of the window that the reader has chosen. They take the place of the whole trace's, in the rows and the totals.

import { LIVE, PEAK, data, rows, totalOf } from "./data.js";
import { state } from "./state.js";

/** @typedef {{end: number, peak: number, before: number, after: number}} Picks Indexes of moments; -1 is before the first. */

const LEVEL_SIZE = 6;
const NO_LEVEL = new Array(LEVEL_SIZE).fill(0);

const totals = data.processes.flatMap((process) => process.totals).concat(data.folded.totals);
const whole = { rows: rows.figures, totals: new Map(totals.map((total) => [total, { ...total }])) };

/** How far the moments that are shown lie from the window's edges, at most. @type {Map<Total, number>} */
export const distances = new Map();

/** @param {Moments} moments @param {number} at @returns {Level} */
function levelOf({ levels }, at) {
  return at < 0 ? NO_LEVEL : levels.slice(at * LEVEL_SIZE, (at + 1) * LEVEL_SIZE);
}

/** @param {number[]} samples @param {number} moment @returns {Level} */
function sampleAt(samples, moment) {
  let after = 0;
  while (after < samples.length && samples[after] <= moment) after += 1 + LEVEL_SIZE;
  return after === 0 ? NO_LEVEL : samples.slice(after - LEVEL_SIZE, after);
}

/** @param {Picks} picks @param {(moment: number) => Level} levelAt @returns {Figures} */
function figuresOf({ end, peak, before, after }, levelAt) {
  const [last, highest, start, stop] = [end, peak, before, after].map(levelAt);
  const gain = (/** @type {number} */ at) => Math.max(0, stop[at] - start[at]);
  return [last[0], highest[0], gain(2), gain(4), last[1], highest[1], gain(3), gain(5)];
}

/** The moments that answer for a window, as transform/window/figures.rs chooses them. @param {Moments} moments @param {number} from @param {number} to */
function pick(moments, from, to) {
  const until = (/** @type {number} */ at) => (at < 0 ? -Infinity : (moments.until[at] ?? Infinity));
  const live = (/** @type {number} */ at) => levelOf(moments, at)[0];
  const allocated = (/** @type {number} */ at) => levelOf(moments, at)[2];
  const [before, last] = [from, to].map((time) => moments.from.findLastIndex((it) => it <= time));
  const first = from < until(before) ? before : before + 1;
  const after = to < until(last) ? last : last + 1;
  const end = to - until(last) <= moments.from[after] - to ? last : after;
  let [peak, atMost] = [end, 0];
  for (let at = first; at <= last; at++) if (live(at) > live(peak)) peak = at;
  for (let at = before + 1; at <= after; at++) atMost = Math.max(atMost, moments.high[at]);
  const isSlight = (/** @type {number} */ error, /** @type {number} */ total) => error <= Math.max(total / 100, 131072);
  const slack = allocated(first) - allocated(before) + allocated(after) - allocated(last);
  const gained = isSlight(slack, allocated(after) - allocated(before)) ? "" : "≤";
  const liveError = after === last ? 0 : Math.max(moments.high[after] - live(end), live(end) - moments.low[after]);
  const marks = moments.areBounds
    ? ["≤", "≤", "~", "~"]
    : [isSlight(liveError, live(end)) ? "" : "~", isSlight(atMost - live(peak), live(peak)) ? "" : "≥", gained, gained];
  const distance = moments.areBounds
    ? Math.max(0, ...moments.until.slice(0, 1).map((it) => it - moments.from[0]))
    : Math.max(before < 0 ? 0 : from - until(before), after === last ? 0 : moments.from[after] - to, 0);
  return { picks: { end, peak, before, after }, marks, distance };
}

/** Whether a window is chosen. */
export function hasWindow() {
  return state.window.length === 2;
}

export function applyWindow() {
  rows.figures = whole.rows;
  distances.clear();
  for (const [total, original] of whole.totals) Object.assign(total, original);
  if (!hasWindow()) return;
  const [from, to] = state.window;
  /** @type {Map<Total | undefined, Picks>} */
  const chosen = new Map();
  for (const total of totals) total.figures = total.figures.map(() => 0);
  for (const process of data.processes.filter((it) => it.started <= to && (it.ended ?? Infinity) >= from)) {
    for (const total of process.totals) {
      const { moments } = total;
      if (!moments) continue;
      const { picks, marks, distance } = pick(moments, from, to);
      total.figures = figuresOf(picks, (at) => levelOf(moments, at));
      total.marks = marks.map((mark, view) => (mark && total.marks[view] ? "~" : mark || total.marks[view]));
      total.peakTime = Math.max(from, moments.from[picks.peak] ?? from);
      distances.set(total, distance);
      chosen.set(total, picks);
    }
  }
  rows.figures = whole.rows.map((column) => column.map(() => 0));
  for (const [key, samples] of Object.entries(rows.samples)) {
    const row = Number(key);
    const picks = chosen.get(totalOf(data.processes[rows.process[row]], rows.domain[row]));
    if (!picks || !samples) continue;
    figuresOf(picks, (at) => sampleAt(samples, at)).forEach((figure, at) => (rows.figures[at][row] = figure));
  }
}

/** The change that a drag across the timeline makes. What stands out in a window is its peak. @param {number[]} window */
export function windowChange(window) {
  return {
    window: window.map(Math.round),
    ...(window.length > 0 && !hasWindow() && state.view === LIVE && { view: PEAK }),
  };
}
