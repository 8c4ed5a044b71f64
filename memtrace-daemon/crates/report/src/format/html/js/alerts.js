// What must be read before the figures: gaps, out-of-memory errors, notes, and what the page has merged.

import { ALL, data, domainName } from "./data.js";
import { fill, html } from "./dom.js";
import { bytes, count, duration } from "./format.js";
import { link, pidLinks } from "./links.js";
import { choiceItems, gapItems, minorGapItems, noteItems } from "./remarks.js";
import { inScope } from "./scope.js";
import { stackView } from "./stack.js";
import { state } from "./state.js";

/** @param {OutOfMemory} error */
function errorItem(error) {
  const { pid } = data.processes[error.process];
  const device = data.domains[error.domain].device ?? domainName(error.domain);
  const held = `${bytes(error.allocated)} allocated${error.reserved > 0 ? ` of ${bytes(error.reserved)} reserved` : ""}`;
  const who = link({ process: error.process, domain: error.domain }, `pid ${pid}`);
  const summary = [`At ${duration(error.time)}, `, who, ` asked for ${bytes(error.size)} on ${device}, with ${held}.`];
  const holders = error.holders.flatMap(({ size, stack }) => [
    html("h3", {}, `${bytes(size)} was held by`),
    stackView(stack, 6),
  ]);
  return html(
    "li",
    {},
    html(
      "details",
      {},
      html("summary", {}, ...summary),
      html("h3", {}, "The request"),
      stackView(error.stack),
      ...holders,
    ),
  );
}

function errorItems() {
  const killed = [...data.processes.keys()].filter((index) => inScope(index) && data.processes[index].oomKilled);
  const errors = data.errors.filter((error) => inScope(error.process)).sort((a, b) => b.time - a.time);
  const earlier = html("details", {}, html("summary", {}, count(errors.length - 3, "earlier error")));
  earlier.addEventListener("toggle", () => earlier.append(html("ul", {}, ...errors.slice(3).map(errorItem))), {
    once: true,
  });
  const kill = `The kernel killed ${state.process === ALL ? count(killed.length, "process", "processes") : "it"} for lack of memory.`;
  return [
    ...(killed.length > 0 ? [html("li", {}, html("div", {}, kill, state.process === ALL && pidLinks(killed)))] : []),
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
    alertBox("notes", "", [...choiceItems(), ...noteItems(), ...minorGapItems()]),
    alertBox("merged", "Merged to keep this page small. JSON and snapshot files keep everything.", merged),
  );
}
