// The controls that the flame graph and the table share.

import { LIVE, VIEWS, comparison } from "./data.js";
import { byId, choice, fill } from "./dom.js";
import { bytes, sum } from "./format.js";
import { chosenKinds, chosenTotals, roughly } from "./scope.js";
import { state, update } from "./state.js";
import { hasWindow } from "./window.js";

const searchField = /** @type {HTMLInputElement} */ (byId("search"));
searchField.addEventListener("input", () => update({ search: searchField.value }));

export function drawSearch() {
  if (searchField.value !== state.search) searchField.value = state.search;
}

export function drawViews() {
  const live = chosenTotals(state.domain).flatMap((total) => total.kinds);
  /** @type {[string, string, string?][]} */
  const kinds = chosenKinds().map((kind) => {
    const size = sum(live, ([name, size]) => (name === kind ? size : 0));
    return [kind, state.view === LIVE && !comparison && !hasWindow() ? `${kind} ${roughly()}${bytes(size)}` : kind];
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
