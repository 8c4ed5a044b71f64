// The processes and rows that the reader's choices select, and their sums.

import { ALL, BLOCKS, comparison, data, frames, rows, stacks } from "./data.js";
import { sum } from "./format.js";
import { state } from "./state.js";

/** @param {number} process */
export function inScope(process) {
  return state.process === ALL || state.process === process;
}

export function chosenProcesses() {
  return data.processes.filter((_, index) => inScope(index));
}

/** The chosen processes' totals, and those of the ones that are no longer listed. @param {number} domain */
export function chosenTotals(domain) {
  const listed = chosenProcesses().flatMap((process) => process.totals);
  return listed.concat(state.process === ALL ? data.folded.totals : []).filter((total) => total.domain === domain);
}

/** Whether the domain's figures come from samples. */
export function isEstimated(domain = state.domain) {
  return comparison?.estimated[domain] ?? chosenTotals(domain).some((total) => total.estimated);
}

/** "≈ " before an estimate, and "≤ " or "≥ " before a bound for a window. */
export function roughly(domain = state.domain, view = state.view) {
  const marks = new Set(chosenTotals(domain).map((total) => total.marks[view]));
  marks.delete("");
  if (isEstimated(domain) || marks.size > 1 || marks.has("~")) return "≈ ";
  return [...marks].map((mark) => `${mark} `).join("");
}

/** The kinds that the chosen processes' memory has in the chosen domain. */
export function chosenKinds() {
  const isChosen = (/** @type {number} */ row) => rows.domain[row] === state.domain && inScope(rows.process[row]);
  return [...new Set(rows.kind.filter((kind, row) => kind && isChosen(row)))].sort();
}

export function chosenRows() {
  const chosen = [];
  for (let row = 0; row < rows.stack.length; row++) {
    const ofKind = state.kind === "" || rows.kind[row] === state.kind;
    if (rows.domain[row] === state.domain && inScope(rows.process[row]) && ofKind) chosen.push(row);
  }
  return chosen;
}

/** A row's figure or, in a comparison, its change. @param {number} row */
export function valueOf(row, figure = state.view) {
  return rows.figures[figure][row] - (comparison ? rows.before[figure][row] : 0);
}

/** How much room a row takes in the flame graph. @param {number} row */
export function weightOf(row) {
  return Math.abs(valueOf(row));
}

/** The sums of some rows in the chosen view. @param {number[]} some */
export function sums(some) {
  return {
    value: sum(some, (row) => valueOf(row)),
    weight: sum(some, weightOf),
    blocks: sum(some, (row) => valueOf(row, state.view + BLOCKS)),
    after: sum(some, (row) => rows.figures[state.view][row]),
  };
}

/** Whether there is a search, and it finds this frame. @param {Frame} frame */
export function isHit({ name, location, file, module }) {
  const search = state.search.trim().toLowerCase();
  const line = /:\d+$/.exec(location)?.[0] ?? "";
  return search !== "" && `${name} ${location}\n${file}${line}\n${module}`.toLowerCase().includes(search);
}

let found = { search: "", frames: new Uint8Array(), stacks: new Uint8Array() };

/** Which frames match the search, and which stacks have one of them; null if there is no search. */
export function matches() {
  const search = state.search.trim().toLowerCase();
  if (search === "") return null;
  if (found.search !== search) {
    const hits = Uint8Array.from(frames, (frame) => Number(isHit(frame)));
    found = { search, frames: hits, stacks: Uint8Array.from(stacks, (it) => Number(it.some((frame) => hits[frame]))) };
  }
  return found;
}

/** Those of the rows whose stacks match the search. @param {number[]} some */
export function matching(some) {
  const hits = matches();
  return hits ? some.filter((row) => hits.stacks[rows.stack[row]]) : some;
}
