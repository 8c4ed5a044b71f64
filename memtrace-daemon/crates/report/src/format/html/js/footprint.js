// What a process's resident set consists of.

import { data } from "./data.js";
import { fill, html, swatch, titled } from "./dom.js";
import { bytes } from "./format.js";
import { state } from "./state.js";

/** @typedef {{name: string, size: number, colour: string, hint: string}} Part */

/** One bar of parts, and their legend. A negative part is only in the legend. @param {Part[]} parts */
export function stackedBar(parts) {
  const pieces = parts.map(({ name, size, colour }) => {
    return size > 0 && html("i", { style: `flex-grow:${size};background:${colour}`, title: `${name}: ${bytes(size)}` });
  });
  const legend = parts.map(({ name, size, colour, hint }) =>
    html("li", { title: hint }, swatch(colour), html("span.muted", {}, name), html("b", {}, bytes(size))),
  );
  return [html("div.bar", {}, ...pieces), html("ul.legend", {}, ...legend)];
}

/** @param {Footprint} it @returns {Part[]} */
function partsOf(it) {
  /** @type {[string, number | null, string, string][]} */
  const parts = [
    [
      "Live heap",
      it.heapLive === null ? null : it.heapLive - it.heapUntouched,
      "--series-0",
      "Live blocks, on pages that were touched",
    ],
    ["Allocator's spare", it.allocatorUnused || null, "--series-2", "Free chunks, headers and padding"],
    [
      "Other private",
      it.otherPrivate,
      "--series-1",
      "Stacks, data, copied pages, and the arenas of pymalloc, Go or a JVM",
    ],
    ["Shared", it.shared, "--series-3", "/dev/shm, memfd and shared anonymous mappings"],
    ["Files", it.file, "--series-4", "Pages of programs, libraries and mapped files"],
    [
      "Unexplained",
      it.unexplained,
      "--series-rest",
      "Private pages from before the attach or the fork, and the error of sampling",
    ],
  ];
  return parts.flatMap(([name, size, colour, hint]) =>
    size === null ? [] : { name, size, colour: `var(${colour})`, hint },
  );
}

export function drawFootprint() {
  const process = data.processes[state.process];
  const it = process?.footprint;
  if (!it) return fill("footprint");
  const remarks = [
    "The split of private memory is estimated from sampled pages.",
    it.heapLive === null && "The heap is not traced, so it is among the other private pages.",
    it.heapUntouched > 0 && `Another ${bytes(it.heapUntouched)} of live heap was not seen to be touched.`,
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
  );
}
