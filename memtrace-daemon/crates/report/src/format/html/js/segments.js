// The map of a GPU pool's segments, in which a block can be chosen.

import { ownLine, pythonFrames } from "./charge.js";
import { LIVE, frames } from "./data.js";
import { facts, hideTip, html, showTip, swatch, titled } from "./dom.js";
import { bytes, count, percent, sum } from "./format.js";
import { rove, upAndDown } from "./keys.js";
import { lineLink } from "./links.js";
import { frameLabel, shortName, stackView } from "./stack.js";

const FIRST_SEGMENTS = 60;
const COLOURED_LINES = 6;
/** About how many rows the first segments fill. */
const MAP_ROWS = 4;

/** A block's own line and its caller, since one helper often makes all tensors. @param {number} stack */
function originOf(stack) {
  const [line, python] = [ownLine(stack), pythonFrames(stack)];
  const at = python.lastIndexOf(line);
  return at > 0 ? [line, python[at - 1]] : [line];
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

/** Marks a block, and shows its stack right under its row of the map. @param {HTMLElement} strip @param {Segment} segment @param {Block | undefined} block @param {HTMLElement} chosen */
function chooseBlock(strip, segment, block, chosen) {
  strip.closest(".segments")?.querySelector(".marker")?.remove();
  chosen.remove();
  if (!block) return;
  const [offset, size, stack] = block;
  const place = `left:${(100 * offset) / segment.size}%;width:${(100 * size) / segment.size}%`;
  strip.append(html("i.marker", { style: place }));
  const where = html("span.muted", {}, `in the segment of ${bytes(segment.size)} at ${segment.address}`);
  chosen.replaceChildren(html("h3", {}, `Block of ${bytes(size)}`, where), stackView(stack, 6));
  let last = /** @type {Element} */ (strip.parentElement);
  const top = (/** @type {Element} */ it) => it.getBoundingClientRect().top;
  while (last.nextElementSibling && top(last.nextElementSibling) === top(last)) last = last.nextElementSibling;
  last.after(chosen);
  chosen.scrollIntoView({ block: "nearest" });
  strip.scrollIntoView({ block: "nearest" });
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
        ["Pool", segment.privatePool === null ? "ordinary" : `private ${segment.privatePool}`],
      ]),
    );
  };
  let current = -1;
  const choose = (/** @type {number} */ at) => chooseBlock(strip, segment, segment.blocks[(current = at)], chosen);
  const onclick = (/** @type {MouseEvent} */ event) => {
    const block = blockAt(event);
    hideTip();
    choose(block ? segment.blocks.indexOf(block) : -1);
  };
  const onkeydown = (/** @type {KeyboardEvent} */ event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1, Enter: 0, " ": 0 }[event.key];
    if (step === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    const next = strip.hasChildNodes() ? current + step : 0;
    choose(Math.max(0, Math.min(segment.blocks.length - 1, next)));
  };
  const style = `background-image:linear-gradient(to right, ${[...stops, "transparent 0"].join()}, transparent)`;
  const isPrivate = segment.privatePool !== null;
  const kind = isPrivate ? "Private segment" : "Segment";
  const about = `${kind} of ${bytes(segment.size)} with ${count(segment.blocks.length, "block")}`;
  const strip = html("div.strip", {
    style,
    role: "button",
    "aria-label": about,
    onmousemove,
    onclick,
    onkeydown,
    onmouseleave: hideTip,
  });
  const note = ` ${percent(used, segment.size)}${isPrivate ? " private" : ""}`;
  const label = html("span", {}, html("b", {}, bytes(segment.size)), note);
  return html("div.segment", { style: `--share:${share}` }, strip, label);
}

/** @param {Pool} pool */
export function segmentMap(pool) {
  if (pool.segments.length === 0) return [];
  const holders = holdersOf(pool);
  const lines = holders.slice(0, COLOURED_LINES).map(({ origin }) => origin);
  const scale =
    sum(pool.segments.slice(0, FIRST_SEGMENTS), ({ size }) => Math.sqrt(size)) /
    Math.min(MAP_ROWS, Math.sqrt(pool.segments.length) * 0.9);
  const chosen = html("div.chosen", { "aria-live": "polite" });
  const views = (/** @type {Segment[]} */ some) =>
    some.map((it) => segmentView(it, Math.sqrt(it.size) / scale, lines, chosen));
  const rest = pool.segments.slice(FIRST_SEGMENTS);
  const showRest = () => {
    more.replaceWith(...views(rest));
    roveStrips(FIRST_SEGMENTS).focus();
  };
  const more = html("button.link", { onclick: showRest }, `Show ${count(rest.length, "smaller segment")}`);
  const map = html("div.segments", {}, ...views(pool.segments.slice(0, FIRST_SEGMENTS)), rest.length > 0 && more);
  const roveStrips = (/** @type {number} */ first) => {
    const strips = /** @type {HTMLElement[]} */ ([...map.querySelectorAll(".strip")]);
    rove(strips, strips[first], upAndDown(strips));
    return strips[first];
  };
  roveStrips(0);
  const scope = { process: pool.process, domain: pool.domain, view: LIVE };
  const legend = holders
    .slice(0, COLOURED_LINES)
    .map(({ stack, size }, place) =>
      html(
        "li",
        {},
        swatch(`var(--series-${place})`),
        lineLink(ownLine(stack), scope, originLabel(stack)),
        html("b", {}, bytes(size)),
      ),
    );
  const missing = (pool.reserved ?? 0) - sum(pool.segments, (segment) => segment.size);
  return [
    titled(count(pool.segments.length, "segment"), "each with the share that is in use"),
    map,
    html(
      "ul.legend",
      {},
      ...legend,
      holders.length > lines.length && html("li", {}, swatch("var(--series-rest)"), "other lines"),
    ),
    html(
      "p.caption",
      {},
      "Larger segments are drawn at a smaller scale. Click a block for its stack, or use the arrow keys.",
      missing > 0 && ` Segments of ${bytes(missing)} are not in the map.`,
      pool.unseen > 0 && " Blocks that are older than the trace look free.",
    ),
  ];
}
