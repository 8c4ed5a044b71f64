// The figures that the table has for each line, and which of them fit.

import { ALLOCATED, BLOCKS, VIEWS, comparison, rows, unitOf } from "./data.js";
import { bytes, number, signed } from "./format.js";
import { valueOf } from "./scope.js";
import { state } from "./state.js";

/** @typedef {{name: string, hint?: string, value: (row: number) => number, format: (value: number) => string, leads?: boolean}} Column */

/** In pixels. The last three are as in stacks.css. */
const WIDTHS = { line: 340, leading: 150, trend: 104, other: 84 };

/** The columns that are the first to go. */
const SPARE_COLUMNS = ["Calls", "Temporary", "Allocated"];

/** @returns {Column[]} */
export function columnsOf() {
  const { view } = state;
  const size = (/** @type {number} */ value) => (value === 0 ? "–" : bytes(value));
  const units = `${unitOf(state.domain).replace(/^./, (first) => first.toUpperCase())}s`;
  const blocks = (/** @type {number} */ row) => valueOf(row, view + BLOCKS);
  if (comparison) {
    return [
      { name: "Change", value: (row) => valueOf(row), format: signed, leads: true },
      { name: "Before", value: (row) => rows.before[view][row], format: size },
      { name: "After", value: (row) => rows.figures[view][row], format: size },
      { name: units, value: blocks, format: (value) => signed(value, number) },
    ];
  }
  return [
    ...VIEWS.map(({ name, hint }, at) => ({
      name,
      hint,
      value: (/** @type {number} */ row) => valueOf(row, at),
      format: size,
      leads: at === view,
    })),
    { name: units, hint: "In the chosen view", value: blocks, format: number },
    ...(view === ALLOCATED || unitOf(state.domain) === "page"
      ? []
      : [{ name: "Calls", value: (/** @type {number} */ row) => valueOf(row, ALLOCATED + BLOCKS), format: number }]),
  ];
}

/** What fits beside a line of ordinary length. The view's column and the one that sorts always stay. @param {Column[]} columns @param {Column | undefined} sortedBy @param {number} width */
export function fitColumns(columns, sortedBy, width) {
  const room = width - WIDTHS.line - WIDTHS.leading;
  const hasTrend = !comparison && room >= WIDTHS.trend;
  const fitting = Math.max(0, Math.floor((room - (hasTrend ? WIDTHS.trend : 0)) / WIDTHS.other));
  const optional = columns.filter((it) => !it.leads);
  const worth = (/** @type {Column} */ it) =>
    SPARE_COLUMNS.includes(it.name) ? SPARE_COLUMNS.indexOf(it.name) : SPARE_COLUMNS.length;
  const kept = optional.toSorted((a, b) => worth(b) - worth(a)).slice(0, fitting);
  return { hasTrend, columns: columns.filter((it) => it.leads || it === sortedBy || kept.includes(it)) };
}
