// The flame graph. Only the boxes that are wide enough to see are ever worked out.

import { VIEWS, byFramePointers, comparison, data, frames, hasPython, rows, stacks, unitOf } from "./data.js";
import { byId, choice, facts, fill, hideTip, html, showTip, titled } from "./dom.js";
import { bytes, count, percent, signed } from "./format.js";
import { chosenRows, matches, roughly, sums, valueOf, weightOf } from "./scope.js";
import { hashOf, pythonFrames, shortName } from "./stack.js";
import { redraw, state, update } from "./state.js";

/** @typedef {{frame: number, parent: Box | null, depth: number, rows: number[], weight: number, value: number, left: number}} Box */

/** In place of a box's frame: all stacks, and the frames that are too narrow to draw. */
const [ROOT, NARROW] = [-1, -2];
const [LEVEL_HEIGHT, NARROWEST, FIRST_LEVELS] = [21, 3, 18];

let levelsShown = FIRST_LEVELS;

/** @param {number} row */
function stackOf(row) {
  return state.onlyPython ? pythonFrames(rows.stack[row]) : stacks[rows.stack[row]];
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
    if (box.depth - top.depth >= levelsShown) {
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
  return frames[box.frame] ?? { kind: "remark", name, location: "", file: "", module: "" };
}

/** Python is cool and native code is warm, with a shade for each file. A change is red or blue. @param {Box} box */
function tint(box) {
  if (comparison) return `--hue:${box.value > 0 ? 28 : 245};--strength:${(1.2 * Math.abs(box.value)) / box.weight}`;
  const { kind, name, file, module } = frameOf(box);
  const shade = 0.7 * hashOf(file || module) + 0.3 * hashOf(name);
  return `--hue:${Math.round(kind === "python" ? 200 + 100 * shade : 30 + 60 * shade)}`;
}

/** @param {MouseEvent} event @param {Box} box @param {Box} root */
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

/** @param {Box} box @param {Box} top @param {number} width */
function boxView(box, top, width) {
  const { kind, location } = frameOf(box);
  const hits = matches();
  const share = Math.min(1, box.weight / top.weight);
  const classes = [
    box.frame === ROOT ? "root" : kind,
    box.depth < top.depth && "above",
    hits?.frames[box.frame] && "hit",
    hits && !box.rows.some((row) => hits.stacks[rows.stack[row]]) && "missed",
  ];
  const place = `left:${(100 * box.left) / top.weight}%;width:${100 * share}%;top:${box.depth * LEVEL_HEIGHT}px`;
  return html(
    ["button.box", ...classes.filter(Boolean)].join("."),
    { style: `${place};${tint(box)}`, tabindex: share < 0.05 ? -1 : 0, "data-key": `box ${box.depth} ${box.frame}` },
    ...(share * width > (box.frame === NARROW ? 200 : 28)
      ? [html("span.label", {}, shortName(frameOf(box)), location && html("span.location", {}, location))]
      : []),
    share * width > 260 && html("span.size", {}, roughly() + (comparison ? signed(box.value) : bytes(box.value))),
  );
}

/** @param {Box} box @returns {number[]} */
function pathTo(box) {
  return box.parent ? [...pathTo(box.parent), ...(box.frame === NARROW ? [] : [box.frame])] : [];
}

/** @param {Box} root */
function graph(root) {
  const above = [];
  let top = root;
  for (const frame of state.zoom) {
    const child = childrenOf(top).find((it) => it.frame === frame);
    if (!child) break;
    above.push(top);
    top = child;
  }
  const width = Math.max(100, byId("explorer").clientWidth - 32);
  const { boxes, isCut } = layOut(top, (top.weight * NARROWEST) / width);
  const views = new Map([...above, ...boxes].map((box) => [boxView(box, top, width), box]));
  const boxUnder = (/** @type {{target: HTMLElement}} */ { target }) => views.get(target.closest(".box") ?? target);
  const area = html("div.boxes", {
    style: `height:${(boxes[boxes.length - 1].depth + 1) * LEVEL_HEIGHT}px`,
    onmouseleave: hideTip,
    onmousemove: (event) => {
      const box = boxUnder(event);
      return box ? describeBox(event, box, root) : hideTip();
    },
    onclick: (event) => {
      const box = boxUnder(event);
      if (box) update({ zoom: pathTo(box) });
    },
  });
  for (const view of views.keys()) area.append(view);
  const deepen = () => {
    levelsShown *= 3;
    redraw(drawFlame);
  };
  return [area, isCut && html("button.more", { onclick: deepen, "data-key": "deeper" }, "Show deeper frames")];
}

export function drawFlame() {
  if (data.domains.length === 0) return fill("flame");
  const chosen = chosenRows().filter((row) => weightOf(row) > 0);
  const root = { ...sums(chosen), frame: ROOT, parent: null, depth: 0, rows: chosen, left: 0 };
  /** @type {[boolean, string, string][]} */
  const directions = [
    [false, "Top down", "Start from the outermost callers"],
    [true, "Inverted", "Start from the lines that allocate"],
  ];
  fill(
    "flame",
    titled(
      "Flame graph",
      comparison ? "Width is the bytes that changed: red grew, and blue shrank" : "Click a frame to zoom",
      state.zoom.length > 0 && html("button.link", { onclick: () => update({ zoom: [] }) }, "Reset zoom"),
      hasPython &&
        choice(
          "Frames",
          [
            [false, "All frames"],
            [true, "Python"],
          ],
          state.onlyPython,
          (onlyPython) => update({ onlyPython }),
        ),
      choice("Direction", directions, state.inverted, (inverted) => update({ inverted })),
    ),
    ...(chosen.length > 0
      ? graph(root)
      : [html("p.empty", {}, comparison ? "Nothing changed in this view." : "No stack has bytes in this view.")]),
  );
}
