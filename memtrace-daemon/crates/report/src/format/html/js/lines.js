// The table of lines, each of which opens to its largest stacks.

import { ALLOCATED, BLOCKS, LIVE, VIEWS, comparison, data, frames, hasPython, rows, stacks, unitOf } from "./data.js";
import { choice, fill, html, meter, titled } from "./dom.js";
import { bytes, count, largest, number, signed, sum } from "./format.js";
import { chosenProcesses, chosenRows, matching, roughly, sums, valueOf, weightOf } from "./scope.js";
import { sample, spanOf, sparkline } from "./series.js";
import { frameLabel, ownLine, pythonLine, stackView } from "./stack.js";
import { ALL, redraw, state } from "./state.js";

/** @typedef {"python" | "innermost" | "every"} Charge */
/** @typedef {{name: string, hint?: string, value: (row: number) => number, format: (value: number) => string, leads?: boolean}} Column */
/** @typedef {{frame: number, key: number}} Line */

const FIRST_LINES = 20;

const table = {
  /** @type {Charge} */
  charge: "python",
  /** A column's name, or "" for that of the view. */
  sort: "",
  reversed: false,
  limit: FIRST_LINES,
  /** @type {Set<number>} */
  open: new Set(),
};

/** @returns {Column[]} */
function columnsOf() {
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

/** Calls `charge` once for each line that a row counts for. @param {number[]} some @param {(frame: number, row: number) => void} charge */
function chargeLines(some, charge) {
  const lastRow = new Int32Array(frames.length).fill(-1);
  for (const row of some) {
    const stack = stacks[rows.stack[row]];
    if (table.charge !== "every") charge(table.charge === "python" ? pythonLine(stack) : ownLine(stack), row);
    else {
      for (const frame of stack) {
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
  chargeLines(some, (frame, row) => ((byFrame[frame] ??= { frame, key: 0 }).key += column?.value(row) ?? 0));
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

/** @param {number[]} some */
function largestStacks(some) {
  const inView = some.filter((row) => weightOf(row) > 0);
  const sorted = (inView.length > 0 ? inView : some).toSorted((a, b) => weightOf(b) - weightOf(a));
  const views = sorted.slice(0, 3).flatMap((row) => {
    const { value, blocks } = sums([row]);
    const process = state.process === ALL && !comparison && data.processes[rows.process[row]];
    const size = roughly() + (comparison ? signed(value) : `${bytes(value)} in ${count(blocks, unitOf(state.domain))}`);
    const owner = [rows.kind[row], process && `pid ${process.pid} ${process.name}`].filter(Boolean).join(" · ");
    return [html("h3", {}, size, html("span.muted", {}, owner)), stackView(rows.stack[row])];
  });
  return [...views, sorted.length > 3 && html("p.muted", {}, `and ${count(sorted.length - 3, "smaller stack")}`)];
}

/** @param {Partial<typeof table>} change */
function changeTable(change) {
  Object.assign(table, change);
  redraw(drawLines);
}

/** @param {Map<number, number[]>} shown Each line's rows. @param {Column[]} columns */
function tableBody(shown, columns) {
  const most = largest([...shown.values()], (some) => Math.abs(sums(some).value));
  return [...shown].flatMap(([frame, some]) => {
    const isOpen = table.open.has(frame);
    const onclick = () => {
      if (!table.open.delete(frame)) table.open.add(frame);
      changeTable({});
    };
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
      !comparison && html("td.trend", {}, trend(some)),
      ...cells,
    );
    return isOpen
      ? [line, html("tr.opened", {}, html("td", { colspan: line.children.length }, ...largestStacks(some)))]
      : [line];
  });
}

export function drawLines() {
  const inView = (/** @type {number} */ row) =>
    !comparison || rows.figures[state.view][row] + rows.before[state.view][row] > 0;
  const chosen = matching(chosenRows()).filter(inView);
  if (chosen.length === 0) return fill("lines");
  const columns = columnsOf();
  const sortedBy =
    table.sort === "Line"
      ? undefined
      : (columns.find((it) => it.name === table.sort) ?? columns.find((it) => it.leads));
  const lines = sortedLines(chosen, sortedBy);
  /** @type {Map<number, number[]>} */
  const shown = new Map(lines.slice(0, table.limit).map(({ frame }) => [frame, []]));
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
    !comparison && html("th.trend", {}, "Live over time"),
    ...columns.map(heading),
  );
  /** @type {[Charge, string, string][]} */
  const charges = [
    [
      "python",
      hasPython ? "Python line" : "Allocating line",
      "Charge each stack to its innermost line, in Python if it has any",
    ],
    ["innermost", "Allocating line", "Charge each stack to the line that called the allocator"],
    ["every", "With callees", "Charge each stack to every line in it"],
  ];
  const more = () => changeTable({ limit: table.limit * 4 });
  fill(
    "lines",
    titled(
      count(lines.length, "line"),
      [state.search.trim() && "In the stacks that match.", roughly() && "Estimated.", "Click one for its stacks"]
        .filter(Boolean)
        .join(" "),
      choice(
        "Charge",
        charges.filter(([it]) => hasPython || it !== "innermost"),
        table.charge,
        (charge) => changeTable({ charge }),
      ),
    ),
    html(
      "div.scrolls",
      {},
      html("table", {}, html("thead", {}, head), html("tbody", {}, ...tableBody(shown, columns))),
    ),
    lines.length > table.limit && html("button.more", { onclick: more, "data-key": "more lines" }, "Show more lines"),
  );
}

/** After a change of view or scope, the table starts again from the largest lines. */
export function resetLines() {
  Object.assign(table, { sort: "", reversed: false, limit: FIRST_LINES });
}
