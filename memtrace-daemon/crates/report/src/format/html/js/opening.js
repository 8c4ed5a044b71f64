// What the page shows until the reader chooses something else.

import { ALL, data } from "./data.js";

/** What the first finding is about, or else the process that ran out of memory, or else the only one that matters. */
function openingScope() {
  const [finding] = data.findings;
  if (finding?.processes.length > 0) {
    return { process: finding.processes.length === 1 ? finding.processes[0] : ALL, domain: finding.domain ?? 0 };
  }
  const killed = data.processes.findIndex((process) => process.oomKilled);
  if (killed >= 0) return { process: killed, domain: 0 };
  if (data.errors.length > 0) return { process: data.errors[0].process, domain: data.errors[0].domain };
  const major = [...data.processes.keys()].filter((index) => !data.processes[index].isMinor);
  return { process: major.length === 1 && data.folded.processes === 0 ? major[0] : ALL, domain: 0 };
}

/** The choices that the page's address keeps. */
export const OPENING = {
  ...openingScope(),
  view: data.view,
  /** The first and the last time of the window; empty for the whole trace. @type {number[]} */
  window: [],
  /** One kind of the domain's memory, or "" for all. */
  kind: "",
  search: "",
  inverted: false,
  /** Which frames the flame graph has. @type {"all" | "python" | "own"} */
  frames: "all",
  /** The frames that lead to the box that fills the flame graph. @type {number[]} */
  zoom: [],
  /** Which line of a stack the table charges. @type {"own" | "python" | "allocating" | "every"} */
  charge: "own",
  /** The lines whose stacks are shown. @type {number[]} */
  open: [],
};

/** @typedef {typeof OPENING} Choices */
