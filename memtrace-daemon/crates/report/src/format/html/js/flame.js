// The flame graph. Only the boxes that are wide enough to see are ever worked out.

import { hasOwnCode, ownFrames, pythonFrames } from "./charge.js";
import { VIEWS, byFramePointers, comparison, data, frames, hasPython, rows, stacks, unitOf } from "./data.js";
import { byId, choice, facts, fill, hideTip, html, showTip, titled } from "./dom.js";
import { bytes, count, percent, signed } from "./format.js";
import { rove } from "./keys.js";
import { chosenRows, matches, roughly, sums, valueOf, weightOf } from "./scope.js";
import { hashOf, shortName } from "./stack.js";
import { redraw, state, update } from "./state.js";

/** @typedef {{frame: number, parent: Box | null, depth: number, rows: number[], weight: number, value: number, left: number}} Box */

/** In place of a box's frame: all stacks, and the frames that are too narrow to draw. */
const [ROOT, NARROW] = [-1, -2];
const [LEVEL_HEIGHT, NARROWEST, FIRST_LEVELS] = [21, 3, 18];

/** A search opens the branches that lead to a match down to here. */
const SEARCHED_LEVELS = 200;

let levelsShown = FIRST_LEVELS;

/** @param {number} row */
function stackOf(row) {
  const stack = rows.stack[row];
  return state.frames === "all" ? stacks[stack] : state.frames === "python" ? pythonFrames(stack) : ownFrames(stack);
}

/** Whether a frame that matches the search is among those that come after a box. @param {Box} box */
function leadsToHit({ rows: some, depth }) {
  const hits = matches();
  const rest = (/** @type {Uint32Array} */ stack) =>
    state.inverted ? stack.subarray(0, Math.max(0, stack.length - depth)) : stack.subarray(depth);
  return (
    hits !== null &&
    some.some(
      (row) =>
        hits.stacks[rows.stack[row]] && weightOf(row) > 0 && rest(stackOf(row)).some((frame) => hits.frames[frame]),
    )
  );
}

/** A box's callees or, inverted, its callers; the largest first. @param {Box} parent */
function childrenOf(parent) {
  /** @type {Map<number, Box>} */
  const children = new Map();
  for (const row of parent.rows) {
    const stack = stackOf(row);
    if (parent.depth >= stack.length) continue;
    const frame = stack[state.inverted ? stack.length - 1 - parent.depth : parent.depth];
    let child = children.get(frame);
    if (!child)
      children.set(frame, (child = { frame, parent, depth: parent.depth + 1, rows: [], weight: 0, value: 0, left: 0 }));
    child.rows.push(row);
    child.weight += weightOf(row);
    child.value += valueOf(row);
  }
  return [...children.values()].sort((a, b) => b.weight - a.weight);
}

/** The boxes from `top` down, level by level. @param {Box} top @param {number} least The weight of the narrowest. */
function layOut(top, least) {
  const boxes = [top];
  let isCut = false;
  for (const box of boxes) {
    const children = box.frame === NARROW ? [] : childrenOf(box);
    const level = box.depth - top.depth;
    if (level >= levelsShown && !(level < SEARCHED_LEVELS && leadsToHit(box))) {
      isCut ||= children.some((child) => child.weight >= least);
      continue;
    }
    const narrow = children.filter((child) => child.weight < least).flatMap((child) => child.rows);
    const rest = { ...sums(narrow), frame: NARROW, parent: box, depth: box.depth + 1, rows: narrow, left: 0 };
    let { left } = box;
    for (const child of [...children, rest].filter((it) => it.weight >= least)) {
      boxes.push(Object.assign(child, { left }));
      left += child.weight;
    }
  }
  return { boxes, isCut };
}

/** @param {Box} box @returns {Frame} */
function frameOf(box) {
  const name = box.frame === ROOT ? "all" : "frames too narrow to draw";
  return frames[box.frame] ?? { kind: "remark", name, location: "", file: "", module: "", isRuntime: false, rank: 0 };
}

/** Python is cool and native code is warm, with a shade for each file. A change is red or blue. @param {Box} box */
function tint(box) {
  if (comparison) return `--hue:${box.value > 0 ? 28 : 245};--strength:${(1.2 * Math.abs(box.value)) / box.weight}`;
  const { kind, name, file, module } = frameOf(box);
  const shade = 0.7 * hashOf(file || module) + 0.3 * hashOf(name);
  return `--hue:${Math.round(kind === "python" ? 200 + 100 * shade : 30 + 60 * shade)}`;
}

/** @param {import("./dom.js").Point} event @param {Box} box @param {Box} root */
function describeBox(event, box, root) {
  const { kind, name, location, file, module } = frameOf(box);
  const { value, after, blocks } = sums(box.rows);
  const unit = unitOf(state.domain);
  const ending = box.rows.filter((row) => stackOf(row).length === box.depth);
  const isGuessed = box.frame >= 0 && box.rows.some((row) => byFramePointers.has(rows.stack[row]));
  showTip(
    event,
    html("b.code", {}, name, kind === "inlined" && " (inlined)"),
    ...[file ? file + (/:\d+$/.exec(location)?.[0] ?? "") : "", module].map(
      (path) => path && html("p.code.muted", {}, path),
    ),
    facts(
      comparison
        ? [
            ["Before", bytes(after - value)],
            ["After", bytes(after)],
            ["Change", `${roughly()}${signed(value)}, ${signed(blocks, (it) => count(it, unit))}`],
          ]
        : [
            [VIEWS[state.view].name, `${roughly()}${bytes(value)} (${percent(value, root.value)})`],
            ["In", count(blocks, unit)],
            !state.inverted && ending.length > 0 && ["By this line itself", bytes(sums(ending).value)],
          ],
    ),
    isGuessed &&
      html("p.caveat", {}, "Some of these stacks were partly unwound by frame pointers, so a caller may be missing."),
  );
}

/**
 * The boxes that stand in for a match that is not drawn, since it is too narrow or too deep, or of a kind that is hidden.
 * @param {Box[]} boxes Each comes after its parent.
 */
function hidingHits(boxes) {
  const hits = matches();
  if (!hits) return new Set();
  /** The last box of each matching row, or null once one of its boxes is a match. @type {Map<number, Box | null>} */
  const last = new Map();
  for (const box of boxes) {
    for (const row of box.rows) {
      if (hits.stacks[rows.stack[row]] && weightOf(row) > 0 && last.get(row) !== null)
        last.set(row, hits.frames[box.frame] ? null : box);
    }
  }
  return new Set(last.values());
}

/** @param {Box} box @param {Box} top @param {number} width @param {boolean} hidesHit */
function boxView(box, top, width, hidesHit) {
  const { kind, location } = frameOf(box);
  const hits = matches();
  const share = Math.min(1, box.weight / top.weight);
  const classes = [
    box.frame === ROOT ? "root" : kind,
    box.depth < top.depth && "above",
    hits?.frames[box.frame] && "hit",
    hidesHit && "hides",
    hits && !box.rows.some((row) => hits.stacks[rows.stack[row]]) && "missed",
  ];
  const size = roughly() + (comparison ? signed(box.value) : bytes(box.value));
  const place = `left:${(100 * box.left) / top.weight}%;width:${100 * share}%;top:${box.depth * LEVEL_HEIGHT}px`;
  return html(
    ["button.box", ...classes.filter(Boolean)].join("."),
    {
      style: `${place};${tint(box)}`,
      "aria-label": `${frameOf(box).name} ${location} ${size}`,
      "data-key": `box ${pathTo(box)} ${box.frame}`,
    },
    ...(share * width > (box.frame === NARROW ? 200 : 28)
      ? [html("span.label", {}, shortName(frameOf(box)), location && html("span.location", {}, location))]
      : []),
    share * width > 260 && html("span.size", {}, size),
  );
}

/** @param {Box} box @returns {number[]} */
function pathTo(box) {
  return box.parent ? [...pathTo(box.parent), ...(box.frame === NARROW ? [] : [box.frame])] : [];
}

/** Where an arrow key leads from a box. @param {Box[]} boxes Level by level. @param {number} at @param {string} key */
function boxBeside(boxes, at, key) {
  const { parent, depth } = boxes[at];
  if (key === "ArrowUp") return parent ? boxes.indexOf(parent) : -1;
  if (key === "ArrowDown") return boxes.findIndex((box) => box.parent === boxes[at]);
  const next = at + (key === "ArrowLeft" ? -1 : 1);
  return boxes[next]?.depth === depth ? next : -1;
}

/** @param {Box} root */
function graph(root) {
  const above = [];
  let top = root;
  for (const frame of state.zoom) {
    const child = childrenOf(top).find((it) => it.frame === frame);
    if (!child || child.weight === 0) break;
    above.push(top);
    top = child;
  }
  const width = Math.max(100, byId("explorer").clientWidth - 32);
  const { boxes, isCut } = layOut(top, (top.weight * NARROWEST) / width);
  const all = [...above, ...boxes];
  const hiding = hidingHits(all);
  const views = new Map(all.map((box) => [boxView(box, top, width, hiding.has(box)), box]));
  const boxUnder = (/** @type {{target: HTMLElement}} */ { target }) => views.get(target.closest(".box") ?? target);
  const area = html("div.boxes", {
    style: `height:${(boxes[boxes.length - 1].depth + 1) * LEVEL_HEIGHT}px`,
    onmouseleave: hideTip,
    onmousemove: (event) => {
      const box = boxUnder(event);
      return box ? describeBox(event, box, root) : hideTip();
    },
    onfocusout: hideTip,
    onfocusin: (event) => {
      const box = event.target.matches(":focus-visible") && boxUnder(event);
      const { left, bottom } = event.target.getBoundingClientRect();
      if (box) describeBox({ clientX: left, clientY: bottom }, box, root);
    },
    onclick: (event) => {
      const box = boxUnder(event);
      if (box) update({ zoom: pathTo(box) });
    },
  });
  const buttons = [...views.keys()];
  for (const button of buttons) area.append(button);
  rove(buttons, buttons[above.length], (at, key) => boxBeside(all, at, key));
  const deepen = () => {
    levelsShown *= 3;
    redraw(drawFlame);
  };
  return [area, isCut && html("button.more", { onclick: deepen, "data-key": "deeper" }, "Show deeper frames")];
}

export function drawFlame() {
  if (data.domains.length === 0) return fill("flame");
  // A stack that has not changed takes no room, but it counts in Before and After.
  const chosen = chosenRows().filter((row) => comparison || weightOf(row) > 0);
  const root = { ...sums(chosen), frame: ROOT, parent: null, depth: 0, rows: chosen, left: 0 };
  /** @type {[boolean, string, string][]} */
  const directions = [
    [false, "Top down", "Start from the outermost callers"],
    [true, "Inverted", "Start from the lines that allocate"],
  ];
  /** @type {[typeof state.frames, string, string?][]} */
  const shown = [["all", "All frames"]];
  if (hasPython) shown.push(["python", "Python"]);
  if (hasOwnCode) shown.push(["own", "Own code", "Leave out the frames of libraries"]);
  fill(
    "flame",
    titled(
      "Flame graph",
      comparison ? "Width is the bytes that changed: red grew, and blue shrank" : "Click a frame to zoom",
      state.zoom.length > 0 && html("button.link", { onclick: () => update({ zoom: [] }) }, "Reset zoom"),
      shown.length > 1 && choice("Frames", shown, state.frames, (frames) => update({ frames })),
      choice("Direction", directions, state.inverted, (inverted) => update({ inverted })),
    ),
    ...(root.weight > 0
      ? graph(root)
      : [html("p.empty", {}, comparison ? "Nothing changed in this view." : "No stack has bytes in this view.")]),
  );
}
