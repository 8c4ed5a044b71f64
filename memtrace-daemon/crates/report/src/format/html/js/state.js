// What the reader has chosen, keeping it in the browser's history, and redrawing the parts that depend on it.

import { addressOf, choicesIn } from "./address.js";
import { hideTip } from "./dom.js";
import { OPENING } from "./opening.js";

export const state = {
  ...OPENING,
  /** The domain that was chosen last. `domain` is another while the chosen process lacks it. */
  wantedDomain: OPENING.domain,
  /** The window's, which the charts and the table are drawn for. */
  width: innerWidth,
};

/** @typedef {keyof typeof state} Key */

/** @type {{keys: Key[], draw: () => void}[]} */
const parts = [];

/** Whether the last change was to the search. Back undoes a whole search, and not each letter. */
let isTyping = false;

/** Draws a part now, and again whenever one of the keys changes. @param {Key[]} keys @param {() => void} draw */
export function watch(keys, draw) {
  parts.push({ keys, draw });
  draw();
}

/** Redraws, and gives the focus back to the control that had it. @param {() => void} draw */
export function redraw(draw) {
  const [key, top] = [document.activeElement?.getAttribute("data-key"), scrollY];
  draw();
  const control = key && document.querySelector(`[data-key="${CSS.escape(key)}"]`);
  if (control instanceof HTMLElement) control.focus({ preventScroll: true });
  hideTip();
  scrollTo({ top });
}

/** @param {Partial<typeof state>} change */
function apply(change) {
  Object.assign(state, change, "domain" in change && { wantedDomain: change.domain });
  redraw(() => parts.filter(({ keys }) => keys.some((key) => key in change)).forEach(({ draw }) => draw()));
}

function currentAddress() {
  return addressOf({ ...state, domain: state.wantedDomain });
}

/** Makes a change, as a step that Back undoes. @param {Partial<typeof state>} change */
export function update(change) {
  const moved = "process" in change || "domain" in change;
  const before = currentAddress();
  apply({
    ...(moved && { kind: "" }),
    ...((moved || "window" in change || "inverted" in change || "frames" in change) && { zoom: [] }),
    ...change,
  });
  const address = currentAddress();
  if (address === before) return;
  const only = Object.keys(change).join();
  const isSmallStep = only === "open" || (only === "search" && isTyping);
  isTyping = only === "search" && state.search !== "";
  try {
    history[isSmallStep ? "replaceState" : "pushState"](null, "", address);
  } catch {
    // A viewer that shows the page in a sandboxed frame refuses that.
  }
}

/** Takes the choices from the address: now, after Back or Forward, and when a link is opened in this tab. */
export function followAddress() {
  const read = () => {
    isTyping = false;
    apply(choicesIn(location.hash));
  };
  addEventListener("popstate", read);
  read();
}
