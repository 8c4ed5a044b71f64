// What the reader has chosen, and redrawing the parts that depend on it.

import { data } from "./data.js";
import { hideTip } from "./dom.js";

/** In place of a process's index. */
export const ALL = -1;

export const state = {
  process: data.processes.length === 1 && data.folded.processes === 0 ? 0 : ALL,
  domain: 0,
  view: data.view,
  /** One kind of the domain's memory, or "" for all. */
  kind: "",
  search: "",
  inverted: false,
  /** Whether the flame graph leaves out the native frames of stacks that have Python ones. */
  onlyPython: false,
  /** The frames that lead to the box that fills the flame graph. @type {number[]} */
  zoom: [],
  /** The window's, which the charts are drawn for. */
  width: innerWidth,
};

/** @typedef {keyof typeof state} Key */

/** These are kept in the address, so that a reload or a link shows the same. @type {Key[]} */
const LINKED = ["process", "domain", "view", "search", "inverted"];

/** @type {{keys: Key[], draw: () => void}[]} */
const parts = [];

/** Draws a part now, and again whenever one of the keys changes. @param {Key[]} keys @param {() => void} draw */
export function watch(keys, draw) {
  parts.push({ keys, draw });
  draw();
}

/** Redraws, and gives the focus back to the control that had it. @param {() => void} draw */
export function redraw(draw) {
  const [key, top] = [document.activeElement?.getAttribute("data-key"), scrollY];
  hideTip();
  draw();
  const control = key && document.querySelector(`[data-key="${CSS.escape(key)}"]`);
  if (control instanceof HTMLElement) control.focus({ preventScroll: true });
  scrollTo({ top });
}

/** @param {Partial<typeof state>} change */
export function update(change) {
  const moved = "process" in change || "domain" in change;
  const all = {
    ...(moved && { kind: "" }),
    ...((moved || "inverted" in change || "onlyPython" in change) && { zoom: [] }),
    ...change,
  };
  Object.assign(state, all);
  redraw(() => parts.filter(({ keys }) => keys.some((key) => key in all)).forEach(({ draw }) => draw()));
  try {
    history.replaceState(null, "", `#${new URLSearchParams(LINKED.map((key) => [key, String(state[key])]))}`);
  } catch {
    // A viewer that shows the page in a sandboxed frame refuses that.
  }
}

export function readAddress() {
  const linked = new URLSearchParams(location.hash.slice(1));
  const limits = { process: data.processes.length, domain: data.domains.length, view: 4 };
  for (const key of /** @type {const} */ (["process", "domain", "view"])) {
    const index = Number(linked.get(key) ?? NaN);
    if (Number.isInteger(index) && index >= 0 && index < limits[key]) state[key] = index;
  }
  state.search = linked.get("search") ?? "";
  state.inverted = linked.get("inverted") === "true";
}
