// A GPU: what PyTorch has allocated against what it has reserved, and what else the process holds there.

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
  const pending = (pool.reserved ?? 0) - pool.allocated - pool.free - (pool.private ?? 0);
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
    {
      name: "Unused in private pools",
      size: pool.private ?? 0,
      colour: "var(--series-1)",
      hint: "Reserved for CUDA graphs or a MemPool. No ordinary request can use it",
    },
    {
      name: pool.mayHidePrivate ? "Free, or in older private pools" : "Free in the pool",
      size: pool.free,
      colour: "var(--free)",
      hint: "Reserved, and in no block",
    },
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

/** Which GPU it is, and how our figure compares with the driver's. @param {Device} gpu */
function deviceLine(gpu) {
  const libraries = gpu.outside.map(([library, size]) => `${library} ${bytes(size)}`);
  const parts = [
    gpu.index !== null && `GPU ${gpu.index}`,
    gpu.uuid,
    gpu.driver !== null && `the driver says ${bytes(gpu.driver)}`,
    gpu.context !== null && `context and unseen ${bytes(gpu.context)}`,
    libraries.length > 0 && `outside PyTorch: ${libraries.join(", ")}`,
  ].filter(Boolean);
  const name = `${gpu.device ?? "An unknown device"} of pid ${data.processes[gpu.process].pid}`;
  return parts.length > 0 ? [html("p.caption", {}, `${name}: ${parts.join(" · ")}`)] : [];
}

export function drawGpu() {
  const pools = data.gpus.filter((pool) => pool.domain === state.domain && inScope(pool.process));
  const { name, device } = data.domains[state.domain] ?? {};
  const isShown = (/** @type {Device} */ gpu) => gpu.device === null || gpu.device === device;
  const gpus = data.devices.filter((gpu) => isShown(gpu) && inScope(gpu.process));
  const lines = name === "cuda" || pools.length > 0 ? gpus.flatMap(deviceLine) : [];
  fill("gpu", ...pools.map((pool) => poolView(pool, pools.length === 1)), ...lines);
}
