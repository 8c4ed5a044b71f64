// The keyboard: shortcuts, the arrow keys in long lists of controls, and keeping the focus in sight.

import { byId } from "./dom.js";
import { update } from "./state.js";

/** @typedef {(at: number, key: string) => number} Move The index that an arrow key leads to. */

const ARROWS = ["ArrowUp", "ArrowDown", "ArrowLeft", "ArrowRight"];

/** Makes many controls one stop for Tab, with the arrow keys to move among them. @param {HTMLElement[]} controls @param {HTMLElement | undefined} first @param {Move} move */
export function rove(controls, first, move) {
  let stop = first ?? controls[0];
  controls.forEach((control, at) => {
    control.tabIndex = control === stop ? 0 : -1;
    control.onfocus = () => {
      stop.tabIndex = -1;
      control.tabIndex = 0;
      stop = control;
    };
    control.onkeydown = (event) => {
      if (!ARROWS.includes(event.key) || event.altKey || event.metaKey) return;
      event.preventDefault();
      controls[move(at, event.key)]?.focus();
    };
  });
}

/** @param {HTMLElement[]} controls @returns {Move} */
export function upAndDown(controls) {
  return (at, key) => Math.min(controls.length - 1, at + Number(key === "ArrowDown") - Number(key === "ArrowUp"));
}

function focusFirstLine() {
  const line = byId("lines").querySelector(".line button");
  (line instanceof HTMLElement ? line : byId("search")).focus();
}

/** Esc empties a field and leaves it. Enter goes from the search to what it found. @param {KeyboardEvent} event @param {HTMLInputElement} field */
function onKeyInField(event, field) {
  if (event.isComposing) return;
  if (event.key === "Escape") {
    field.value = "";
    field.dispatchEvent(new Event("input"));
    field.blur();
  } else if (event.key === "Enter" && field.id === "search") {
    event.preventDefault();
    focusFirstLine();
  }
}

/** The browser takes a control that the sticky toolbar covers for one that is in sight. @param {FocusEvent} event */
function clearOfToolbar({ target }) {
  if (
    !(target instanceof HTMLElement) ||
    !target.matches(":focus-visible") ||
    !target.closest("#summary, #flame, #lines")
  )
    return;
  const covered = byId("toolbar").offsetHeight + 4 - target.getBoundingClientRect().top;
  if (covered > 0) scrollBy({ top: -covered });
}

export function listenToKeys() {
  byId("skip").addEventListener("click", focusFirstLine);
  addEventListener("focusin", clearOfToolbar, { capture: true });
  addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.target instanceof HTMLInputElement) return onKeyInField(event, event.target);
    if (event.key === "Escape") update({ zoom: [] });
    if (event.key === "/") {
      event.preventDefault();
      const search = /** @type {HTMLInputElement} */ (byId("search"));
      search.focus();
      search.select();
    }
  });
}
