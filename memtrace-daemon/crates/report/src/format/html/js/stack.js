// Showing one frame, or one stack.

import { OWN_CODE, ownPlace } from "./charge.js";
import { byFramePointers, frames, stacks } from "./data.js";
import { html } from "./dom.js";
import { count } from "./format.js";
import { isHit } from "./scope.js";

/** @param {string} text */
export function hashOf(text) {
  let hash = 0;
  for (let at = 0; at < text.length; at++) hash = (Math.imul(hash, 31) + text.charCodeAt(at)) >>> 0;
  return Math.imul(hash, 2654435761) / 2 ** 32 + 0.5;
}

/** A long C++ or Rust name without its template arguments and parameters. @param {Frame} frame */
export function shortName({ kind, name }) {
  if (name.length <= 60 || kind === "python" || kind === "remark") return name;
  let [short, depth] = ["", 0];
  for (const piece of name.split(/(\(anonymous namespace\)|operator(?:\(\)|[<>=-]+)|->|^<|[<>()])/)) {
    if (depth > 0 && (piece === ">" || piece === ")")) depth--;
    if (depth === 0) short += piece;
    if ((piece === "<" || piece === "(") && short !== piece && depth++ === 0) short += "…";
  }
  return short.replaceAll("(anonymous namespace)::", "");
}

/** The function, and where it is. A long place loses its start, and keeps the line's number. @param {Frame} frame */
export function frameLabel(frame) {
  return [
    html(`span.name.${frame.kind}`, { title: frame.name }, shortName(frame)),
    frame.location &&
      html(
        "span.location",
        { title: frame.file || frame.module, dir: "rtl" },
        html("bdi", { dir: "ltr" }, frame.location),
      ),
  ];
}

/**
 * Which frames a shortened stack keeps: the one that allocated, the own line with what it calls, the user's next ones,
 * and whatever the search finds.
 * @param {Frame[]} path Innermost first. @param {number} own The place of the own line. @param {number} limit
 */
function keptFrames(path, own, limit) {
  if (path.length <= limit) return path.map(() => true);
  const kept = new Set([
    0,
    path.findIndex((frame) => !frame.isRuntime),
    path.findIndex((frame) => frame.kind === "python"),
    own - 1,
    own,
  ]);
  kept.delete(-1);
  // A stack with none of the user's code keeps the callers of its line, whoever's they are.
  const least = path[own].rank >= OWN_CODE ? OWN_CODE : 0;
  for (let at = own; at < path.length && kept.size < limit; at++) if (path[at].rank >= least) kept.add(at);
  return path.map((frame, at) => kept.has(at) || frame.kind === "remark" || isHit(frame));
}

/** One item that opens to several. @param {HTMLElement[]} items @param {string} noun */
function foldedItems(items, noun) {
  if (items.length < 2) return items;
  const onclick = () => {
    item.replaceWith(...items);
    items[0].tabIndex = -1;
    items[0].focus({ preventScroll: true });
  };
  const item = html("li", {}, html("button.link", { onclick }, `… ${count(items.length, noun)}`));
  return [item];
}

/** Innermost first, with recursion shown once. A long stack starts shortened. @param {Frame[]} outermostFirst */
export function framesView(outermostFirst, limit = 10, ownFrame = outermostFirst[ownPlace(outermostFirst)]) {
  /** @type {Frame[]} */
  const path = [];
  /** @type {number[]} */
  const times = [];
  for (const frame of outermostFirst.toReversed()) {
    const last = path.at(-1);
    if (
      last &&
      last.name === frame.name &&
      last.location === frame.location &&
      last.kind === frame.kind &&
      frame !== ownFrame
    )
      times[times.length - 1]++;
    else {
      path.push(frame);
      times.push(1);
    }
  }
  const own = Math.max(0, path.indexOf(ownFrame));
  const items = path.map((frame, at) => {
    const remarks = [frame.kind === "inlined" && "inlined", times[at] > 1 && `×${times[at]}`];
    const classes = [frame.rank >= OWN_CODE && "own", at === own && "charged", isHit(frame) && "hit"];
    return html(
      ["li", ...classes.filter(Boolean)].join("."),
      {},
      ...frameLabel(frame),
      ...remarks.map((text) => text && html("span.tag", {}, text)),
    );
  });
  const kept = keptFrames(path, own, limit);
  const list = html("ol.stack");
  for (let from = 0, at = 0; at <= path.length; at++) {
    if (at < path.length && !kept[at]) continue;
    const areLibrary = path.slice(from, at).every((frame) => frame.rank < OWN_CODE);
    list.append(
      ...foldedItems(items.slice(from, at), areLibrary ? "library frame" : "more frame"),
      ...items.slice(at, at + 1),
    );
    from = at + 1;
  }
  return list;
}

/** The same for one of the page's stacks. @param {number | null} stack */
export function stackView(stack, limit = 10) {
  if (stack === null) return html("p.muted", {}, "Its stack is not known.");
  const list = framesView(
    Array.from(stacks[stack], (frame) => frames[frame]),
    limit,
  );
  if (byFramePointers.has(stack))
    list.append(html("li.caveat", {}, "Partly unwound by frame pointers, so a caller may be missing."));
  return list;
}
