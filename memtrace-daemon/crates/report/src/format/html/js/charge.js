// Which line a stack is charged to, and which of its frames are Python's or the user's.

import { frames, stacks } from "./data.js";

/** The least rank of the user's own code. A program that is installed stands in for it. */
export const OWN_CODE = 3;

export const hasOwnCode = frames.some((frame) => frame.rank >= OWN_CODE);

/** Where the innermost frame of the highest rank is, as in model/own. @param {Frame[]} path Outermost first. */
export function ownPlace(path) {
  return path.reduce((best, frame, at) => (frame.rank >= path[best].rank ? at : best), 0);
}

/** Works out each stack's answer once. @template T @param {(stack: Uint32Array) => T} find */
function perStack(find) {
  /** @type {T[]} */
  const known = new Array(stacks.length);
  return (/** @type {number} */ stack) => (known[stack] ??= find(stacks[stack]));
}

/** A stack that ends in a remark has lost its inner frames, so none of the others may be blamed. @param {(stack: Uint32Array) => number | undefined} find */
function lineFinder(find) {
  return perStack((stack) => {
    const last = stack[stack.length - 1];
    return frames[last].kind === "remark" ? last : (find(stack) ?? last);
  });
}

/** @param {Uint32Array} stack */
function outsideRuntime(stack) {
  return stack.findLast((frame) => !frames[frame].isRuntime && frames[frame].kind !== "remark");
}

/** The innermost line of the user's own code or, if the stack has none, of the nearest thing to it. */
export const ownLine = lineFinder((stack) =>
  stack.reduce((best, frame) => (frames[frame].rank >= frames[best].rank ? frame : best)),
);

export const CHARGES = {
  own: ownLine,
  python: lineFinder((stack) => stack.findLast((frame) => frames[frame].kind === "python") ?? outsideRuntime(stack)),
  allocating: lineFinder(outsideRuntime),
};

/** A stack's remarks and the frames that are wanted, or all its frames if none is. @param {(frame: Frame) => boolean} isWanted */
function frameFilter(isWanted) {
  return perStack((stack) =>
    stack.some((frame) => isWanted(frames[frame]))
      ? stack.filter((frame) => isWanted(frames[frame]) || frames[frame].kind === "remark")
      : stack,
  );
}

export const pythonFrames = frameFilter((frame) => frame.kind === "python");
export const ownFrames = frameFilter((frame) => frame.rank >= OWN_CODE);
