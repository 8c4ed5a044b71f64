// Links to a process or a line of this report. They are real ones, so they can be copied or opened in another tab.

import { addressOf } from "./address.js";
import { data } from "./data.js";
import { byId, html } from "./dom.js";
import { update } from "./state.js";

/** @typedef {import("./dom.js").Child} Child */
/** @typedef {Partial<import("./opening.js").Choices>} Change */

/** How many of several processes get a link. */
const LINKED_PIDS = 4;

/** @param {Change} change @param {() => void} reveal Brings the result into view. @param {Child[]} children */
function anchor(change, reveal, children) {
  const onclick = (/** @type {MouseEvent} */ event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    update(change);
    reveal();
  };
  return html("a.link", { href: addressOf(change), onclick }, ...children);
}

/** @param {string} id */
function revealPart(id) {
  const part = byId(id);
  part.tabIndex = -1;
  part.focus();
}

/** Brings a line of the table into view with its stacks, and puts the focus on it. @param {number} frame */
export function revealLine(frame) {
  const button = byId("lines").querySelector(`[data-key="line ${frame}"]`);
  if (!(button instanceof HTMLElement)) return;
  button.scrollIntoView({ block: "center" });
  button.focus();
}

/** @param {Change} change @param {Child[]} children */
export function link(change, ...children) {
  return anchor(change, () => revealPart("search" in change ? "summary" : "heading"), children);
}

/** @param {number} process @param {string} text */
export function processLink(process, text) {
  return link({ process }, text);
}

/** It opens an own line in the table. @param {number} frame @param {Change} scope @param {Child[]} children */
export function lineLink(frame, scope, ...children) {
  return anchor({ ...scope, search: "", charge: "own", open: [frame] }, () => revealLine(frame), children);
}

/** Links to the first few of some processes, each after its program's name. @param {number[]} some @param {Change} scope */
export function pidLinks(some, scope = {}) {
  /** A process that execs has several entries. The first is the one that matters. @type {Map<string, number>} */
  const onePerPid = new Map();
  for (const index of some) {
    const { labels, pid } = data.processes[index];
    const key = `${labels.find(([name]) => name === "host")?.[1]} ${pid}`;
    if (!onePerPid.has(key)) onePerPid.set(key, index);
  }
  const linked = [...onePerPid.values()].slice(0, LINKED_PIDS);
  const links = linked.flatMap((process, at) => {
    const { program, pid } = data.processes[process];
    const isNamed = at > 0 && data.processes[linked[at - 1]].program === program;
    return [
      !isNamed && html("span.program", { title: program }, program),
      link({ ...scope, process }, isNamed ? String(pid) : `pid ${pid}`),
    ];
  });
  const more = onePerPid.size - linked.length;
  return some.length > 0 && html("span.pids", {}, ...links, more > 0 && `and ${more} more`);
}
