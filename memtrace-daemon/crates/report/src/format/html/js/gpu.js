// PyTorch's allocator on a GPU: allocated against reserved.

import { data } from "./data.js";
import { fill, html, titled } from "./dom.js";
import { stackedBar } from "./footprint.js";
import { bytes } from "./format.js";
import { processLink } from "./links.js";
import { inScope } from "./scope.js";
import { segmentMap } from "./segments.js";
import { state } from "./state.js";

/** @param {Pool} pool @param {boolean} alone */
function poolView(pool, alone) {
  const known = (/** @type {number | null} */ size) => (size === null ? "unknown" : bytes(size));
  const pending = (pool.reserved ?? 0) - pool.allocated - pool.free;
  const parts = [
    { name: "Allocated", size: pool.allocated - pool.unseen, colour: "var(--accent)", hint: "In live blocks" },
    {
      name: "Allocated before tracing",
      size: pool.unseen,
      colour: "var(--series-rest)",
      hint: "These blocks have no stacks",
    },
    {
      name: "Awaiting a stream",
      size: pending,
      colour: "var(--reserved)",
      hint: "Freed, but still in use by a stream",
    },
    { name: "Free in the pool", size: pool.free, colour: "var(--free)", hint: "Reserved, and in no block" },
  ];
  const { pid } = data.processes[pool.process];
  const open = !alone && processLink(pool.process, `Segments of pid ${pid}`);
  return html(
    "div.pool",
    {},
    titled(
      `${data.domains[pool.domain].device}: ${bytes(pool.allocated)} allocated of ${known(pool.reserved)} reserved`,
      `largest free block ${known(pool.largestFree)} · outside PyTorch ${known(pool.outside)}`,
      open,
    ),
    ...stackedBar(parts.filter((part) => part.size > 0)),
    ...(alone ? segmentMap(pool) : []),
  );
}

export function drawGpu() {
  const pools = data.gpus.filter((pool) => pool.domain === state.domain && inScope(pool.process));
  fill("gpu", ...pools.map((pool) => poolView(pool, pools.length === 1)));
}
