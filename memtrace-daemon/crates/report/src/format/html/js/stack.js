// Showing one frame, or one stack.

import { byFramePointers, frames, hasPython, stacks } from "./data.js";
import { html } from "./dom.js";
import { count } from "./format.js";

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

/** The function, and where it is. @param {Frame} frame */
export function frameLabel(frame) {
  return [
    html(`span.name.${frame.kind}`, { title: frame.name }, shortName(frame)),
    frame.location && html("span.location", { title: frame.file || frame.module }, frame.location),
  ];
}

/** @type {Uint32Array[]} */
const withoutNative = new Array(stacks.length);

/** A stack's Python frames and remarks, or all its frames if none is Python's. @param {number} stack */
export function pythonFrames(stack) {
  const all = stacks[stack];
  return (withoutNative[stack] ??= all.some((frame) => frames[frame].kind === "python")
    ? all.filter((frame) => frames[frame].kind === "python" || frames[frame].kind === "remark")
    : all);
}

/** The innermost Python frame, or else the innermost. @param {Uint32Array} stack */
export function pythonLine(stack) {
  return (hasPython ? stack.findLast((frame) => frames[frame].kind === "python") : null) ?? ownLine(stack);
}

/** The innermost frame outside the allocator and the language's libraries. @param {Uint32Array} stack */
export function ownLine(stack) {
  const last = stack[stack.length - 1];
  if (frames[last].kind === "remark") return last;
  return stack.findLast((frame) => !frames[frame].isRuntime && frames[frame].kind !== "remark") ?? last;
}

/** Innermost first, with recursion shown once. A long stack starts folded. @param {number | null} stack */
export function stackView(stack, limit = 10) {
  if (stack === null) return html("p.muted", {}, "Its stack is not known.");
  /** @type {{frame: number, times: number}[]} */
  const runs = [];
  for (const frame of stacks[stack].toReversed()) {
    const last = runs.at(-1);
    if (last?.frame === frame) last.times++;
    else runs.push({ frame, times: 1 });
  }
  const items = runs.map(({ frame, times }) => {
    const remarks = [frames[frame].kind === "inlined" && "inlined", times > 1 && `×${times}`];
    return html("li", {}, ...frameLabel(frames[frame]), ...remarks.map((text) => text && html("span.tag", {}, text)));
  });
  /** @param {HTMLElement[]} hidden @param {string} noun */
  const folded = (hidden, noun) => {
    if (hidden.length < 2) return hidden;
    const item = html(
      "li",
      {},
      html("button.link", { onclick: () => item.replaceWith(...hidden) }, `… ${count(hidden.length, noun)}`),
    );
    return [item];
  };
  // A library can have dozens of frames inside the Python line, which must stay in sight.
  const python = runs.findIndex(({ frame }) => frames[frame].kind === "python");
  const first = python > limit / 2 ? python - 1 : 0;
  return html(
    "ol.stack",
    {},
    ...folded(items.slice(0, first), "native frame"),
    ...items.slice(first, first + limit),
    ...folded(items.slice(first + limit), "more frame"),
    byFramePointers.has(stack) &&
      html("li.caveat", {}, "Partly unwound by frame pointers, so a caller may be missing."),
  );
}
