// Gaps, notes and the options that the user chose, as items of a list.

import { ALL, comparison, data } from "./data.js";
import { html } from "./dom.js";
import { count, grouped } from "./format.js";
import { pidLinks } from "./links.js";
import { inScope } from "./scope.js";
import { state } from "./state.js";

/** @typedef {import("./dom.js").Child} Child */
/** @typedef {Remark & {owners: Child[]}} Owned */

/** One item for each kind, so that no kind is hidden. Its other wordings are folded. @param {Owned[]} remarks */
function remarkItems(remarks) {
  return grouped(remarks, (it) => it.kind).map(([first, ...others]) => {
    const lines = others.map(({ detail, owners }) => html("p", {}, detail, ...owners));
    const more =
      others.length > 0 && html("details", {}, html("summary", {}, `${others.length} more of this kind`), ...lines);
    return html("li", {}, html("code", {}, first.kind), html("div", {}, first.detail, ...first.owners, more));
  });
}

/** @param {SharedRemark[]} remarks */
function ofChosen(remarks) {
  return remarks.filter(({ processes }) => state.process === ALL || processes.includes(state.process));
}

/** @param {Remark & {processes: number[]}} remark @returns {Owned} */
function withPids(remark) {
  return { ...remark, owners: [state.process === ALL && pidLinks(remark.processes)] };
}

/** What both sides of a comparison have is said once. @param {Side[]} sides @param {keyof Remarks} list @returns {Owned[]} */
function ofSides(sides, list) {
  const all = sides.flatMap((side) => side.remarks[list].map((remark) => ({ ...remark, side: side.name })));
  return grouped(all, (it) => `${it.kind}\n${it.detail}`).map((same) => ({
    ...same[0],
    owners: same.map(({ side, who }) => html("span.pids", {}, html("span.tag", {}, side), list === "gaps" && who)),
  }));
}

/** @param {SharedRemark} gap */
function isOfMinor({ processes }) {
  return state.process === ALL && processes.length > 0 && processes.every((index) => data.processes[index].isMinor);
}

export function gapItems() {
  if (comparison) return remarkItems(ofSides(comparison.sides, "gaps"));
  return remarkItems(
    ofChosen(data.remarks.gaps)
      .filter((gap) => !isOfMinor(gap))
      .map(withPids),
  );
}

/** The gaps that only wrappers and small helpers have, folded into one item. */
export function minorGapItems() {
  const gaps = data.remarks.gaps.filter(isOfMinor);
  if (gaps.length === 0) return [];
  const summary = html("summary", {}, `${count(gaps.length, "gap")} of wrappers and small helpers`);
  return [html("li", {}, html("details", {}, summary, html("ul", {}, ...remarkItems(gaps.map(withPids)))))];
}

export function choiceItems() {
  if (comparison) return remarkItems(ofSides(comparison.sides, "choices"));
  return remarkItems(ofChosen(data.remarks.choices).map((choice) => ({ ...choice, owners: [] })));
}

/** Those of the largest processes come first. A minor process has its notes only on its own page. */
export function noteItems() {
  const { processes } = data;
  const chosen = [...processes.keys()].filter(
    (index) => inScope(index) && (index === state.process || !processes[index].isMinor),
  );
  chosen.sort((a, b) => processes[b].size - processes[a].size);
  const notes = chosen.flatMap((process) => processes[process].notes.map((note) => ({ ...note, process })));
  const shared = grouped(notes, (it) => `${it.kind}\n${it.detail}`);
  return remarkItems(shared.map((same) => withPids({ ...same[0], processes: same.map((it) => it.process) })));
}
