// PyTorch's allocator on a GPU: allocated against reserved, and a map of the segments.

import { data, frames } from "./data.js";
import { facts, fill, hideTip, html, showTip, swatch, titled } from "./dom.js";
import { stackedBar } from "./footprint.js";
import { bytes, count, percent, sum } from "./format.js";
import { inScope } from "./scope.js";
import { frameLabel, pythonFrames, shortName, stackView } from "./stack.js";
import { state, update } from "./state.js";

const FIRST_SEGMENTS = 60;
const COLOURED_LINES = 6;
/** About how many rows the first segments fill. */
const MAP_ROWS = 4;

/** A block's line and its caller, since one helper often makes all tensors. @param {number} stack */
function originOf(stack) {
  return [...pythonFrames(stack).slice(-2)].reverse();
}

/** @param {number} stack */
function originLabel(stack) {
  const [line, caller] = originOf(stack).map((frame) => frames[frame]);
  return html(
    "span.frame",
    {},
    ...frameLabel(line),
    caller && html("span.location", {}, `← ${shortName(caller)} ${caller.location}`),
  );
}

/** The lines that hold the most in a pool, largest first. @param {Pool} pool */
function holdersOf(pool) {
  /** @type {Map<string, {origin: string, stack: number, size: number}>} */
  const held = new Map();
  for (const [, size, stack, pending] of pool.segments.flatMap((segment) => segment.blocks)) {
    if (stack === null || pending) continue;
    const origin = originOf(stack).join();
    held.set(origin, { origin, stack, size: size + (held.get(origin)?.size ?? 0) });
  }
  return [...held.values()].sort((a, b) => b.size - a.size);
}

/** @param {Segment} segment @param {number} share Of a row. @param {string[]} lines @param {HTMLElement} chosen */
function segmentView(segment, share, lines, chosen) {
  // One gradient with hard stops draws any number of blocks, in the theme's colours.
  const stops = [];
  let drawn = 0;
  for (const [offset, size, stack, pending] of segment.blocks) {
    const [from, to] = [offset, offset + size].map((at) => (100 * at) / segment.size);
    if (to - drawn < 0.1 && drawn > 0) continue;
    const place = stack === null ? -1 : lines.indexOf(originOf(stack).join());
    const colour = pending ? "var(--reserved)" : `var(--series-${place < 0 ? "rest" : place})`;
    const end = to - from > 2 ? `calc(${to}% - 1px)` : `max(${to}%, ${from}% + 1px)`;
    stops.push(`transparent 0 ${from}%, ${colour} 0 ${end}`);
    drawn = to;
  }
  const blockAt = (/** @type {MouseEvent} */ event) => {
    const pixel = segment.size / strip.clientWidth;
    const within = (/** @type {number} */ slack) =>
      segment.blocks.find(
        ([offset, size]) => offset - slack <= event.offsetX * pixel && event.offsetX * pixel < offset + size + slack,
      );
    return within(0) ?? within(2 * pixel);
  };
  const used = sum(segment.blocks, ([, size]) => size);
  const onmousemove = (/** @type {MouseEvent} */ event) => {
    const [, size, stack, pending] = blockAt(event) ?? [];
    showTip(
      event,
      html(
        "b",
        {},
        size === undefined
          ? "In no block"
          : `Block of ${bytes(size)}${pending ? ", freed but still in use by a stream" : ""}`,
      ),
      typeof stack === "number" && originLabel(stack),
      facts([
        [segment.expandable ? "Expandable segment" : "Segment", `${bytes(segment.size)} at ${segment.address}`],
        ["In use", `${bytes(used)} in ${count(segment.blocks.length, "block")}`],
        ["Stream", segment.stream],
      ]),
    );
  };
  const onclick = (/** @type {MouseEvent} */ event) => {
    const block = blockAt(event);
    chosen.replaceChildren(...(block ? [html("h3", {}, `Block of ${bytes(block[1])}`), stackView(block[2])] : []));
  };
  const style = `background-image:linear-gradient(to right, ${[...stops, "transparent 0"].join()}, transparent)`;
  const strip = html("div.strip", { style, onmousemove, onclick, onmouseleave: hideTip });
  const label = html("span", {}, html("b", {}, bytes(segment.size)), ` ${percent(used, segment.size)}`);
  return html("div.segment", { style: `--share:${share}` }, strip, label);
}

/** @param {Pool} pool */
function segmentMap(pool) {
  if (pool.segments.length === 0) return [];
  const holders = holdersOf(pool);
  const lines = holders.slice(0, COLOURED_LINES).map(({ origin }) => origin);
  const scale =
    sum(pool.segments.slice(0, FIRST_SEGMENTS), ({ size }) => Math.sqrt(size)) /
    Math.min(MAP_ROWS, Math.sqrt(pool.segments.length) * 0.9);
  const chosen = html("div.chosen");
  const views = (/** @type {Segment[]} */ some) =>
    some.map((it) => segmentView(it, Math.sqrt(it.size) / scale, lines, chosen));
  const rest = pool.segments.slice(FIRST_SEGMENTS);
  const more = html(
    "button.link",
    { onclick: () => more.replaceWith(...views(rest)) },
    `Show ${count(rest.length, "smaller segment")}`,
  );
  const legend = holders
    .slice(0, COLOURED_LINES)
    .map(({ stack, size }, place) =>
      html("li", {}, swatch(`var(--series-${place})`), originLabel(stack), html("b", {}, bytes(size))),
    );
  const missing = (pool.reserved ?? 0) - sum(pool.segments, (segment) => segment.size);
  return [
    titled(count(pool.segments.length, "segment"), "each with the share that is in use"),
    html("div.segments", {}, ...views(pool.segments.slice(0, FIRST_SEGMENTS)), rest.length > 0 && more),
    html(
      "ul.legend",
      {},
      ...legend,
      holders.length > lines.length && html("li", {}, swatch("var(--series-rest)"), "other lines"),
    ),
    html(
      "p.caption",
      {},
      "Larger segments are drawn at a smaller scale. Click a block for its stack.",
      missing > 0 && ` Segments of ${bytes(missing)} are not in the map.`,
      pool.unseen > 0 && " Blocks that are older than the trace look free.",
    ),
    chosen,
  ];
}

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
  const open =
    !alone && html("button.link", { onclick: () => update({ process: pool.process }) }, `Segments of pid ${pid}`);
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
