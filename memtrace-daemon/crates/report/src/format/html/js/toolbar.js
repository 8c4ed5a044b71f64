// The controls that the flame graph and the table share, and the sentence that sums up what they show.

import { LIVE, PEAK, VIEWS, comparison, data, domainName, rows, totalOf, unitOf } from "./data.js";
import { byId, choice, fill, html } from "./dom.js";
import { bytes, count, percent, sum } from "./format.js";
import { chosenProcesses, chosenRows, chosenTotals, inScope, matches, matching, roughly, sums } from "./scope.js";
import { state, update } from "./state.js";

export function drawViews() {
  const ofStacks = rows.kind.filter(
    (kind, row) => kind && rows.domain[row] === state.domain && inScope(rows.process[row]),
  );
  const live = chosenTotals(state.domain).flatMap((total) => total.kinds);
  /** @type {[string, string, string?][]} */
  const kinds = [...new Set(ofStacks)].sort().map((kind) => {
    const size = sum(live, ([name, size]) => (name === kind ? size : 0));
    return [kind, state.view === LIVE && !comparison ? `${kind} ${roughly()}${bytes(size)}` : kind];
  });
  fill(
    "views",
    choice(
      "View",
      VIEWS.map(({ name, hint }, view) => [view, name, hint]),
      state.view,
      (view) => update({ view }),
    ),
    kinds.length > 0 && choice("Kind", [["", "All kinds"], ...kinds], state.kind, (kind) => update({ kind })),
  );
}

function meaning() {
  const processes = chosenProcesses().filter((process) => totalOf(process, state.domain));
  if (state.view === PEAK)
    return sum(processes, (process) => process.copies) > 1
      ? "at each process's own peak. The peaks need not coincide."
      : "at the peak.";
  if (state.view !== LIVE) return `${VIEWS[state.view].hint.toLowerCase()}.`;
  const ended = processes.filter((process) => process.state === "exited" || process.state === "execed").length;
  const unit = unitOf(state.domain);
  if (unit !== "block")
    return `${unit === "page" ? "touched and not released" : "not unmapped"}${ended > 0 ? " by the end" : ""}.`;
  if (ended === 0) return "allocated and not yet freed.";
  return ended === processes.length ? "not freed by the end." : "not yet freed, with what ended processes never freed.";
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
  const found = matches() && sums(matching(chosen)).weight;
  fill(
    "summary",
    html(
      "span",
      {},
      ...total,
      roughly() && " These are estimates from samples.",
      elsewhere > 0 && ` Another ${bytes(elsewhere)} is in stacks or processes that this report leaves out.`,
    ),
    found !== null &&
      html(
        "span.found",
        {},
        found > 0 ? `${roughly()}${bytes(found)} matches (${percent(found, weight)})` : "Nothing matches",
      ),
  );
}

export function listenToKeys() {
  const search = /** @type {HTMLInputElement} */ (byId("search"));
  search.value = state.search;
  search.addEventListener("input", () => update({ search: search.value }));
  addEventListener("keydown", (event) => {
    if (event.target instanceof HTMLInputElement || event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.key === "Escape") update({ zoom: [] });
    if (event.key === "/") {
      event.preventDefault();
      search.select();
    }
  });
}
