// The sentence that sums up what the flame graph and the table show, and what a search has found.

import {
  ALL,
  LIVE,
  PEAK,
  VIEWS,
  comparison,
  data,
  domainName,
  hasEnded,
  hasPython,
  rows,
  totalOf,
  unitOf,
} from "./data.js";
import { fill, html } from "./dom.js";
import { bytes, count, duration, largest, percent, sum } from "./format.js";
import { link } from "./links.js";
import {
  chosenProcesses,
  chosenRows,
  chosenTotals,
  inScope,
  isEstimated,
  matches,
  matching,
  roughly,
  sums,
} from "./scope.js";
import { state } from "./state.js";
import { distances, hasWindow } from "./window.js";

/** What the figures of a window are, and how near its edges the moments lie that they come from. */
function windowMeaning() {
  const totals = chosenTotals(state.domain).filter((total) => distances.has(total));
  const [from, to] = state.window.map((time) => duration(time, 1000));
  const highest =
    totals.length === 1
      ? `at the window's peak, at ${duration(totals[0].peakTime, 1000)}`
      : "at each process's peak in the window";
  const texts = [
    `live at ${to}`,
    highest,
    `allocated from ${from} to ${to}`,
    `freed almost at once, from ${from} to ${to}`,
  ];
  const distance = Math.max(
    1000,
    largest(totals, (total) => distances.get(total) ?? 0),
  );
  const lacking = chosenTotals(state.domain).filter((total) => !total.moments).length;
  return (
    `${texts[state.view]}. Times are to within ${duration(distance, 1000)}.` +
    (lacking > 0
      ? ` The page has no past for ${count(lacking, "small or summed process", "small or summed processes")}.`
      : "")
  );
}

function meaning() {
  if (hasWindow()) return windowMeaning();
  const processes = chosenProcesses().filter((process) => totalOf(process, state.domain));
  if (state.view === PEAK)
    return sum(processes, (process) => process.copies) > 1
      ? "at each process's own peak. The peaks need not coincide."
      : "at the peak.";
  if (state.view !== LIVE) return `${VIEWS[state.view].hint.toLowerCase()}.`;
  const ended = processes.filter(hasEnded).length;
  const unit = unitOf(state.domain);
  if (unit !== "block")
    return `${unit === "page" ? "touched and not released" : "not unmapped"}${ended > 0 ? " by the end" : ""}.`;
  if (ended === 0) return "allocated and not yet freed.";
  return ended === processes.length ? "not freed by the end." : "not yet freed, with what ended processes never freed.";
}

/** `--top` and `--match` leave out stacks that the domain's totals still count. @param {Side[]} sides @param {number[]} chosen */
function leftOutOfComparison(sides, chosen) {
  const { value, after } = sums(chosen);
  const left = [after - value, after].map((size, side) => sides[side].totals[state.domain][state.view] - size);
  return (
    left.some((size) => size > 0) &&
    ` Before and After lack ${bytes(left[0])} and ${bytes(left[1])}, in stacks that this report leaves out.`
  );
}

/** If nothing in view matches, it says where something does. @param {number[]} chosen @param {number} whole */
function searchResult(chosen, whole) {
  const here = matching(chosen);
  const { weight } = sums(here);
  if (weight > 0) return [`${roughly()}${bytes(weight)} matches (${percent(weight, whole)})`];
  if (here.length > 0) {
    const stacksMatch = count(here.length, "stack matches", "stacks match");
    return [`${stacksMatch}, with no ${comparison ? "change" : "bytes"} in this view`];
  }
  const anywhere = matching([...rows.stack.keys()]);
  const row = anywhere.find((row) => inScope(rows.process[row])) ?? anywhere[0];
  if (row === undefined) {
    const hint = " Frames such as the interpreter's own are only in a page that is written with --frames all.";
    return ["Nothing matches.", hasPython && !data.hasAllFrames && html("span.muted", {}, hint)];
  }
  const [process, domain] = [inScope(rows.process[row]) ? state.process : ALL, rows.domain[row]];
  const place = `${domainName(domain)}${process === state.process ? "" : " of all processes"}`;
  return ["No match here, but in ", link({ process, domain, search: state.search }, place)];
}

export function drawSummary() {
  if (data.domains.length === 0) return fill("summary", "No memory was traced.");
  const chosen = chosenRows();
  const { value, weight, blocks } = sums(chosen);
  const strong = (/** @type {number} */ size, tone = "") => html("b", { class: tone }, roughly() + bytes(size));
  const name = `${state.kind} ${domainName(state.domain)}`.trim();
  const total = comparison
    ? [
        strong((weight + value) / 2, "grew"),
        " more in the stacks that grew, and ",
        strong((weight - value) / 2, "shrank"),
        " less in those that shrank.",
      ]
    : [strong(value), ` of ${name} in ${count(blocks, unitOf(state.domain))}, ${meaning()}`];
  const elsewhere =
    comparison || state.kind ? 0 : sum(chosenTotals(state.domain), (it) => it.figures[state.view]) - value;
  const found = matches() && searchResult(chosen, weight);
  fill(
    "summary",
    html(
      "span",
      {},
      ...total,
      isEstimated() && " These are estimates from samples.",
      data.window && ` The report is of a window: ${data.window}`,
      elsewhere > 0 && ` Another ${bytes(elsewhere)} is in stacks or processes that this report leaves out.`,
      comparison && !state.kind && leftOutOfComparison(comparison.sides, chosen),
    ),
    found && html("span.found", {}, ...found),
  );
}
