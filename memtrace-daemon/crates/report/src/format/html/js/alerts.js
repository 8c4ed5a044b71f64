// What must be read before the figures: gaps, out-of-memory errors, notes, and what the page has merged.

import { comparison, data, domainName } from "./data.js";
import { fill, html } from "./dom.js";
import { bytes, count, duration } from "./format.js";
import { chosenProcesses, inScope } from "./scope.js";
import { stackView } from "./stack.js";
import { ALL, state, update } from "./state.js";

/** @typedef {import("./dom.js").Child} Child */

/** Links to the first few of some processes. @param {Process[]} processes */
function pidLinks(processes) {
  if (state.process !== ALL) return null;
  const onePerPid = [...new Map(processes.map((process) => [process.pid, process])).values()];
  const links = onePerPid.slice(0, 4).map((process) => {
    const onclick = () => update({ process: data.processes.indexOf(process) });
    return html("button.link", { onclick, title: process.name }, String(process.pid));
  });
  return html("span.pids", {}, "pid", ...links, onePerPid.length > 4 && `and ${onePerPid.length - 4} more`);
}

/** One item for each kind, so that no kind is hidden. Its other wordings are folded. @param {"gaps" | "notes"} list */
function remarkItems(list) {
  /** @type {Map<string, Map<string, Process[]>>} */
  const kinds = new Map();
  for (const process of chosenProcesses()) {
    for (const { kind, detail } of process[list]) {
      const details = kinds.get(kind) ?? new Map();
      if (!details.has(detail)) details.set(detail, []);
      kinds.set(kind, details);
      details.get(detail).push(process);
    }
  }
  return [...kinds].map(([kind, details]) => {
    const [first, ...others] = [...details].sort((a, b) => b[1].length - a[1].length);
    const lines = others.map(([detail, processes]) => html("p", {}, detail, pidLinks(processes)));
    const more =
      others.length > 0 && html("details", {}, html("summary", {}, `${others.length} more of this kind`), ...lines);
    return remarkItem({ kind, detail: first[0] }, pidLinks(first[1]), more);
  });
}

/** @param {Remark} remark @param {Child[]} more */
function remarkItem({ kind, detail }, ...more) {
  return html("li", {}, html("code", {}, kind), html("div", {}, detail, ...more));
}

function gapItems() {
  if (comparison) {
    return comparison.sides.flatMap((side) => side.gaps.map((gap) => remarkItem(gap, html("span.tag", {}, side.name))));
  }
  const items = remarkItems("gaps");
  if (state.process !== ALL) return items;
  const lost = { kind: "lost_events", detail: `${count(data.lostEvents, "event")} lost in all.` };
  return [...(data.lostEvents > 0 ? [lost] : []), ...data.folded.gaps].map((gap) => remarkItem(gap)).concat(items);
}

/** @param {OutOfMemory} error */
function errorItem(error) {
  const { pid } = data.processes[error.process];
  const device = data.domains[error.domain].device ?? domainName(error.domain);
  const held = `${bytes(error.allocated)} allocated${error.reserved > 0 ? ` of ${bytes(error.reserved)} reserved` : ""}`;
  const summary = `At ${duration(error.time)}, pid ${pid} asked for ${bytes(error.size)} on ${device}, with ${held}.`;
  const holders = error.holders.flatMap(({ size, stack }) => [
    html("h3", {}, `${bytes(size)} was held by`),
    stackView(stack, 4),
  ]);
  return html(
    "li",
    {},
    html(
      "details",
      {},
      html("summary", {}, summary),
      html("h3", {}, "The request"),
      stackView(error.stack),
      ...holders,
    ),
  );
}

function errorItems() {
  const killed = chosenProcesses().filter((process) => process.oomKilled);
  const errors = data.errors.filter((error) => inScope(error.process)).sort((a, b) => b.time - a.time);
  const earlier = html("details", {}, html("summary", {}, count(errors.length - 3, "earlier error")));
  earlier.addEventListener("toggle", () => earlier.append(html("ul", {}, ...errors.slice(3).map(errorItem))), {
    once: true,
  });
  const kill = `The kernel killed ${state.process === ALL ? count(killed.length, "process", "processes") : "it"} for lack of memory.`;
  return [
    ...(killed.length > 0 ? [html("li", {}, html("div", {}, kill, pidLinks(killed)))] : []),
    ...errors.slice(0, 3).map(errorItem),
    ...(errors.length > 3 ? [html("li", {}, earlier)] : []),
  ];
}

/** @param {string} name @param {string} title @param {HTMLElement[]} items */
function alertBox(name, title, items) {
  return items.length > 0 && html(`div.alert.${name}`, {}, title && html("h2", {}, title), html("ul", {}, ...items));
}

export function drawAlerts() {
  const merged = data.merged.map((text) => html("li", {}, text));
  fill(
    "alerts",
    alertBox("errors", "Out of memory", errorItems()),
    alertBox("gaps", "Gaps: these figures are incomplete", gapItems()),
    alertBox("notes", "", remarkItems("notes")),
    alertBox("merged", "Merged to keep this page small. JSON and snapshot files keep everything.", merged),
  );
}
