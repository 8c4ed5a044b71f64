// The table of lines, each of which opens to its largest stacks.

import { CHARGES } from "./charge.js";
import { columnsOf, fitColumns } from "./columns.js";
import { ALL, LIVE, comparison, data, frames, hasPython, rows, stacks, unitOf } from "./data.js";
import { byId, choice, facts, fill, html, meter, titled } from "./dom.js";
import { bytes, count, grouped, largest, signed, sum } from "./format.js";
import { pidLinks } from "./links.js";
import { chosenProcesses, chosenRows, isEstimated, matching, roughly, sums, valueOf, weightOf } from "./scope.js";
import { sample, spanOf, sparkline } from "./series.js";
import { frameLabel, stackView } from "./stack.js";
import { redraw, state, update } from "./state.js";

/** @typedef {import("./columns.js").Column} Column */
/** @typedef {{frame: number, key: number, value: number}} Line */

const FIRST_LINES = 20;

const table = {
  /** A column's name, or "" for that of the view. */
  sort: "",
  reversed: false,
  limit: FIRST_LINES,
  /** In a comparison. */
  showsUnchanged: false,
};

/** Calls `charge` once for each line that a row counts for. @param {number[]} some @param {(frame: number, row: number) => void} charge */
function chargeLines(some, charge) {
  const lastRow = new Int32Array(frames.length).fill(-1);
  for (const row of some) {
    const stack = rows.stack[row];
    if (state.charge !== "every") charge(CHARGES[state.charge](stack), row);
    else {
      for (const frame of stacks[stack]) {
        if (lastRow[frame] !== row) charge(frame, row);
        lastRow[frame] = row;
      }
    }
  }
}

/** The lines in the order of a column or, with none, of their names. @param {number[]} some @param {Column | undefined} column */
function sortedLines(some, column) {
  /** @type {Line[]} */
  const byFrame = new Array(frames.length);
  chargeLines(some, (frame, row) => {
    const line = (byFrame[frame] ??= { frame, key: 0, value: 0 });
    line.key += column?.value(row) ?? 0;
    line.value += valueOf(row);
  });
  const { compare } = new Intl.Collator("en", { numeric: true });
  const label = (/** @type {Line} */ { frame }) => `${frames[frame].name} ${frames[frame].location}`;
  const lines = byFrame
    .filter(Boolean)
    .sort((a, b) => (column ? Math.abs(b.key) - Math.abs(a.key) : compare(label(a), label(b))));
  return table.reversed ? lines.reverse() : lines;
}

/** A line's live bytes over time, if the page has the timelines of nearly all of them. @param {number[]} some */
function trend(some) {
  const known = some.filter((row) => rows.timelines[row]);
  const isCovered = (/** @type {number} */ view) =>
    sum(known, (row) => valueOf(row, view)) >= 0.95 * sum(some, (row) => valueOf(row, view));
  if (known.length === 0 || !isCovered(LIVE) || !isCovered(state.view)) return null;
  const tracks = known.flatMap((row) =>
    (rows.timelines[row] ?? []).map((series) => ({ series, process: data.processes[rows.process[row]] })),
  );
  return sparkline(sample(tracks, spanOf(chosenProcesses()), 40));
}

/** One stack in several processes is one entry. @param {number[]} some */
function largestStacks(some) {
  const inView = some.filter((row) => weightOf(row) > 0);
  const byWeight = (inView.length > 0 ? inView : some).toSorted((a, b) => weightOf(b) - weightOf(a));
  const entries = grouped(byWeight, (row) => `${rows.stack[row]} ${rows.kind[row]}`).map((same) => ({
    same,
    ...sums(same),
  }));
  entries.sort((a, b) => b.weight - a.weight);
  const views = entries.slice(0, 3).flatMap(({ same, value, blocks }) => {
    const size = roughly() + (comparison ? signed(value) : `${bytes(value)} in ${count(blocks, unitOf(state.domain))}`);
    const owners = state.process === ALL && !comparison && pidLinks(same.map((row) => rows.process[row]));
    return [html("h3", {}, size, html("span.muted", {}, rows.kind[same[0]], owners)), stackView(rows.stack[same[0]])];
  });
  return [...views, entries.length > 3 && html("p.muted", {}, `and ${count(entries.length - 3, "smaller stack")}`)];
}

/** @param {Partial<typeof table>} change */
function changeTable(change) {
  Object.assign(table, change);
  redraw(drawLines);
}

/** @param {Map<number, number[]>} shown Each line's rows. @param {Column[]} columns @param {Column[]} others Those that don't fit. @param {boolean} hasTrend */
function tableBody(shown, columns, others, hasTrend) {
  const most = largest([...shown.values()], (some) => Math.abs(sums(some).value));
  return [...shown].flatMap(([frame, some]) => {
    const isOpen = state.open.includes(frame);
    const onclick = () => update({ open: isOpen ? state.open.filter((it) => it !== frame) : [...state.open, frame] });
    const name = html(
      "button.frame",
      { "aria-expanded": isOpen, "data-key": `line ${frame}` },
      ...frameLabel(frames[frame]),
    );
    const cells = columns.map(({ value, format, leads }) => {
      const total = sum(some, value);
      const tone = !comparison || total === 0 ? "" : total > 0 ? ".grew" : ".shrank";
      return leads
        ? html(`td.leads${tone}`, {}, html("div", {}, meter(total, most), format(total)))
        : html("td", {}, format(total));
    });
    const line = html(
      "tr.line",
      { onclick },
      html("td", {}, name),
      hasTrend && html("td.trend", {}, trend(some)),
      ...cells,
    );
    if (!isOpen) return [line];
    const rest = others.length > 0 && facts(others.map(({ name, value, format }) => [name, format(sum(some, value))]));
    return [line, html("tr.opened", {}, html("td", { colspan: line.children.length }, rest, ...largestStacks(some)))];
  });
}

function offeredCharges() {
  /** @type {[typeof state.charge, string, string][]} */
  const charges = [
    ["own", "Own line", "Charge each stack to its innermost line in your own code"],
    ["python", "Python line", "Charge each stack to its innermost line, in Python if it has any"],
    ["allocating", "Allocating line", "Charge each stack to the line that called the allocator"],
    ["every", "With callees", "Charge each stack to every line in it"],
  ];
  return charges.filter(([it]) => it !== "python" || hasPython);
}

export function drawLines() {
  const inView = (/** @type {number} */ row) =>
    !comparison || rows.figures[state.view][row] + rows.before[state.view][row] > 0;
  const chosen = matching(chosenRows()).filter(inView);
  if (chosen.length === 0) return fill("lines");
  const every = columnsOf();
  const sortedBy =
    table.sort === "Line" ? undefined : (every.find((it) => it.name === table.sort) ?? every.find((it) => it.leads));
  const { columns, hasTrend } = fitColumns(every, sortedBy, byId("explorer").clientWidth - 32);
  const others = every.filter((it) => !columns.includes(it));
  const sorted = sortedLines(chosen, sortedBy);
  const hidesUnchanged = comparison && !table.showsUnchanged && state.search.trim() === "";
  const lines = hidesUnchanged ? sorted.filter((line) => line.value !== 0) : sorted;
  // A link can open a line that is further down.
  const listed = lines.filter(({ frame }, place) => place < table.limit || state.open.includes(frame));
  /** @type {Map<number, number[]>} */
  const shown = new Map(listed.map(({ frame }) => [frame, []]));
  chargeLines(chosen, (frame, row) => shown.get(frame)?.push(row));

  /** @param {{name: string, hint?: string, leads?: boolean}} column */
  const heading = ({ name, hint, leads }) => {
    const isSorted = name === (sortedBy?.name ?? "Line");
    const order = table.reversed === (name === "Line") ? "descending" : "ascending";
    const onclick = () => changeTable({ sort: name, reversed: isSorted && !table.reversed });
    const button = html("button", { onclick, title: hint, "data-key": `sort ${name}` }, name);
    return html(leads ? "th.leads" : "th", { "aria-sort": isSorted ? order : undefined }, button);
  };
  const head = html(
    "tr",
    {},
    heading({ name: "Line" }),
    hasTrend && html("th.trend", {}, "Live over time"),
    ...columns.map(heading),
  );
  const more = () => changeTable({ limit: table.limit * 4 });
  fill(
    "lines",
    titled(
      count(lines.length, hidesUnchanged ? "changed line" : "line"),
      [state.search.trim() && "In the stacks that match.", isEstimated() && "Estimated.", "Click one for its stacks"]
        .filter(Boolean)
        .join(" "),
      choice("Charge", offeredCharges(), state.charge, (charge) => update({ charge })),
    ),
    lines.length > 0 &&
      html("table", {}, html("thead", {}, head), html("tbody", {}, ...tableBody(shown, columns, others, hasTrend))),
    lines.length > listed.length && html("button.more", { onclick: more, "data-key": "more lines" }, "Show more lines"),
    sorted.length > lines.length &&
      html(
        "button.more",
        { onclick: () => changeTable({ showsUnchanged: true }) },
        `Show ${count(sorted.length - lines.length, "unchanged line")}`,
      ),
  );
}

/** After a change of view or scope, the table starts again from the largest lines. */
export function resetLines() {
  Object.assign(table, { sort: "", reversed: false, limit: FIRST_LINES, showsUnchanged: false });
}
