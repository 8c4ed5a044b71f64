// What stands out in the whole report, with links to the processes and the lines.

import { ownLine } from "./charge.js";
import { ALL, LIVE, PEAK, data, frames, rows, unpackFrame } from "./data.js";
import { fill, html } from "./dom.js";
import { sum } from "./format.js";
import { lineLink, pidLinks } from "./links.js";
import { framesView } from "./stack.js";

/** @type {Record<string, string | undefined>} */
const FINDING_NAMES = {
  out_of_memory: "Out of memory",
  leak: "Leak",
  python_objects: "Python objects",
  fragmentation: "Fragmentation",
  copy_on_write: "Copy-on-write",
  gpu_fragmentation: "GPU fragmentation",
  spike: "Spike",
};

/** A link to the finding's line in the table, in the view that shows most of it. The page may lack the line. @param {Finding} finding @param {Frame} line */
function tableLink({ kind, processes, domain }, line) {
  const isSame = (/** @type {Frame} */ it) =>
    it.name === line.name && it.location === line.location && it.file === line.file;
  const charged = [...rows.stack.keys()].filter(
    (row) =>
      rows.domain[row] === domain && isSame(frames[ownLine(rows.stack[row])]) && processes.includes(rows.process[row]),
  );
  if (domain === null || charged.length === 0) return null;
  const [live, peak] = [LIVE, PEAK].map((view) => sum(charged, (row) => rows.figures[view][row]));
  const view = peak > live || kind === "spike" || kind === "out_of_memory" ? PEAK : LIVE;
  const largest = charged.reduce((best, row) => (rows.figures[view][row] > rows.figures[view][best] ? row : best));
  const scope = {
    process: processes.length === 1 ? processes[0] : ALL,
    domain,
    view,
    window: [],
    kind: kind === "copy_on_write" ? "copied" : "",
  };
  return lineLink(ownLine(rows.stack[largest]), scope, "Go to its line");
}

/** A sentence has commands between backticks. @param {string} text */
function withCode(text) {
  return text.split(/`([^`]+)`/).map((part, at) => (at % 2 === 1 ? html("code", {}, part) : part));
}

/** @param {Finding} finding */
function findingItem(finding) {
  const { kind, text, processes, domain, ownFrame } = finding;
  const path = finding.frames.map(unpackFrame);
  const line = ownFrame === null ? undefined : path[ownFrame];
  const stack = path.length > 0 && html("div", { hidden: "" }, framesView(path, 10, line));
  const onclick = () => {
    if (stack) toggle.setAttribute("aria-expanded", String(!stack.toggleAttribute("hidden")));
  };
  const toggle = html("button.link", { onclick, "aria-expanded": false }, "Stack");
  const links = [
    line && tableLink(finding, line),
    stack && toggle,
    pidLinks(processes, domain === null ? {} : { domain }),
  ];
  return html(
    kind === "out_of_memory" ? "li.finding.errors" : "li.finding",
    {},
    html("b.kind", {}, FINDING_NAMES[kind] ?? kind),
    html("div", {}, html("p", {}, ...withCode(text)), html("p.links", {}, ...links), stack),
  );
}

export function drawFindings() {
  fill(
    "findings",
    data.findings.length > 0
      ? html("ol.card", {}, ...data.findings.map(findingItem))
      : data.allClear && html("p.card.clear", {}, data.allClear),
  );
}
