// What a process's resident set consists of.

import { ownLine } from "./charge.js";
import { data, frames } from "./data.js";
import { fill, html, swatch, titled } from "./dom.js";
import { bytes, count } from "./format.js";
import { frameLabel, stackView } from "./stack.js";
import { state } from "./state.js";

/** @typedef {{name: string, size: number, colour: string, hint: string, bound?: Bound}} Part */

/** @param {number} size @param {Bound} bound */
function bounded(size, bound = "estimate") {
  return bound === "unknown" ? "unknown" : { estimate: "", atLeast: "≥ ", atMost: "≤ " }[bound] + bytes(size);
}

/** One bar of parts, and their legend. A negative part is only in the legend. @param {Part[]} parts */
export function stackedBar(parts) {
  const pieces = parts.map(({ name, size, colour, bound }) => {
    return (
      size > 0 &&
      html("i", { style: `flex-grow:${size};background:${colour}`, title: `${name}: ${bounded(size, bound)}` })
    );
  });
  const legend = parts.map(({ name, size, colour, hint, bound }) =>
    html("li", { title: hint }, swatch(colour), html("span.muted", {}, name), html("b", {}, bounded(size, bound))),
  );
  return [html("div.bar", {}, ...pieces), html("ul.legend", {}, ...legend)];
}

/** @param {Footprint} it @returns {Part[]} */
function partsOf(it) {
  /** The more that is untouched, the less is resident. @type {Record<Bound, Bound>} */
  const opposite = { estimate: "estimate", atLeast: "atMost", atMost: "atLeast", unknown: "unknown" };
  /** @type {[string, number | null, string, string, Bound?][]} */
  const parts = [
    [
      "Live heap",
      it.heapLive === null ? null : it.heapLive - it.heapUntouched,
      "--series-0",
      "Live blocks, on pages that were touched",
      opposite[it.heapUntouchedBound],
    ],
    [
      "Allocator's spare",
      it.heapLive === null ? it.allocatorUnused || null : it.allocatorUnused,
      "--series-2",
      "Free chunks, headers and padding",
      it.allocatorUnusedBound,
    ],
    [
      "Other private",
      it.otherPrivate,
      "--series-1",
      "Stacks, data, copied pages, and the arenas of pymalloc, Go or a JVM",
    ],
    [
      "Inherited",
      it.inherited || null,
      "--series-5",
      "Private pages that it got at the fork, and has not copied since",
    ],
    ["Shared", it.shared, "--series-3", "/dev/shm, memfd and shared anonymous mappings"],
    ["Files", it.file, "--series-4", "Pages of programs, libraries and mapped files"],
    ["Unexplained", it.unexplained, "--series-rest", "Private pages from before the attach, and the error of sampling"],
  ];
  return parts.flatMap(([name, size, colour, hint, bound]) =>
    size === null ? [] : { name, size, colour: `var(${colour})`, hint, bound },
  );
}

/** @param {Pin} pin */
function pinView({ size, live, blocks, stack }) {
  const summary = `${bytes(size)} is pinned by ${bytes(live)} in ${count(blocks, "block")}`;
  const line = stack !== null && html("span.frame", {}, ...frameLabel(frames[ownLine(stack)]));
  return html("details.pin", {}, html("summary", {}, summary, line), stackView(stack));
}

export function drawFootprint() {
  const process = data.processes[state.process];
  const it = process?.footprint;
  if (!it) return fill("footprint");
  const remarks = [
    "The split of private memory is estimated from sampled pages.",
    it.heapLive === null && "The heap is not traced, so it is among the other private pages.",
    it.heapUntouched > 0 &&
      it.heapUntouchedBound !== "unknown" &&
      `Another ${bounded(it.heapUntouched, it.heapUntouchedBound)} of live heap was not seen to be touched.`,
    it.pinned !== null &&
      it.pinned > 0 &&
      `Live blocks keep ${bytes(it.pinned)} of the allocator's spare from going back to the kernel.`,
    it.swapped !== null && it.swapped > 0 && `${bytes(it.swapped)} more is in swap.`,
  ];
  const when = process.state === "running" ? "now" : "when it was last seen";
  const pss =
    it.pss !== null &&
    html("span.muted", { title: "With each shared page divided among its users" }, `PSS ${bytes(it.pss)}`);
  fill(
    "footprint",
    titled(`Resident set: ${bytes(it.rss)}`, when, pss),
    ...stackedBar(partsOf(it)),
    html("p.caption", {}, remarks.filter(Boolean).join(" ")),
    ...data.pins.filter((pin) => pin.process === state.process).map(pinView),
  );
}
