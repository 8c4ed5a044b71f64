// The moments that a timeline points out: execs, exits, and running out of memory.

import { ALL, data, stateOf } from "./data.js";
import { svg } from "./dom.js";
import { bytes } from "./format.js";
import { inScope } from "./scope.js";
import { state } from "./state.js";

/** @typedef {{time: number, kind: "oom" | "exec" | "exit", text: string}} Mark */

const MARK_LABELS = { oom: "out of memory", exec: "exec", exit: "exit" };

/** Those of the chosen processes, the gravest first. */
export function chosenMarks() {
  /** @type {Mark[]} */
  const marks = [];
  for (const { process, time, size } of data.errors) {
    if (inScope(process))
      marks.push({ time, kind: "oom", text: `pid ${data.processes[process].pid} could not get ${bytes(size)}` });
  }
  data.processes.forEach((process, index) => {
    const { pid, parent, started, ended } = process;
    if (!inScope(index) || (state.process === ALL && process.isMinor)) return;
    const before = parent === null ? null : data.processes[parent];
    if (state.process !== ALL && before?.state === "execed" && before.pid === pid) {
      marks.push({ time: started, kind: "exec", text: `pid ${pid} exec'd this program` });
    }
    if (ended !== null && process.state !== "unfollowed") {
      const kind = process.oomKilled ? "oom" : process.state === "execed" ? "exec" : "exit";
      marks.push({ time: ended, kind, text: `pid ${pid} ${stateOf(process)}` });
    }
  });
  return marks.sort((a, b) => Number(b.kind === "oom") - Number(a.kind === "oom"));
}

/**
 * A pin for each mark, and a line and a label for those that have room.
 * @param {Mark[]} marks @param {(time: number) => number} x @param {number} width @param {number} height
 */
export function markPins(marks, x, width, height) {
  /** @type {[number, number][]} */
  const labelled = [];
  const pinned = new Set();
  const pins = marks.flatMap(({ time, kind }) => {
    const at = Math.min(width, Math.max(0, x(time)));
    if (pinned.has(Math.round(at / 4))) return [];
    pinned.add(Math.round(at / 4));
    const half = MARK_LABELS[kind].length * 3.3;
    const middle = Math.min(width + 8 - half, Math.max(half - 8, at));
    const hasRoom = labelled.every(([from, to]) => middle + half + 6 < from || middle - half - 6 > to);
    if (hasRoom) labelled.push([middle - half, middle + half]);
    return svg(
      "g",
      { class: `mark ${kind}` },
      (hasRoom || kind === "oom") && svg("line", { x1: at, x2: at, y1: -4, y2: height }),
      svg("path", { d: kind === "exec" ? `M${at} -11l4 4-4 4-4-4z` : `M${at - 4} -10h8l-4 7z` }),
      hasRoom && svg("text", { x: middle, y: -15, "text-anchor": "middle" }, MARK_LABELS[kind]),
    );
  });
  return pins.reverse();
}
