// Unpacking the data that the page carries.

import { byId } from "./dom.js";

/** @returns {Promise<Packed>} */
async function unpack() {
  // guard.js looks for this.
  document.documentElement.dataset.started = "yes";
  try {
    const text = atob(byId("data").textContent ?? "");
    const gzip = new Uint8Array(text.length);
    for (let at = 0; at < text.length; at++) gzip[at] = text.charCodeAt(at);
    return await new Response(new Blob([gzip]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
  } catch (error) {
    byId("loading").textContent = "This report can't be opened: the file is damaged, or the browser is too old.";
    throw error;
  }
}

export const data = await unpack();
export const { rows, comparison } = data;

/** @param {PackedFrame} packed @returns {Frame} */
export function unpackFrame([kind, name, location, file, module, isRuntime, rank]) {
  return { kind, name, location, file, module, isRuntime, rank };
}

export const frames = data.frames.map(unpackFrame);

/** In place of a process's index. */
export const ALL = -1;

export const hasPython = frames.some((frame) => frame.kind === "python");

/** Each stack's frames, outermost first. @type {Uint32Array[]} */
export const stacks = [];
/** The stacks that were unwound by frame pointers. @type {Set<number>} */
export const byFramePointers = new Set();

for (let all = new Uint32Array(data.calls), used = 0, at = 0; at < data.stacks.length;) {
  const [guessed, common, more] = data.stacks.slice(at, (at += 3));
  const stack = all.subarray(used, (used += common + more));
  if (common > 0) stack.set(stacks[stacks.length - 1].subarray(0, common));
  for (let depth = common; depth < stack.length; depth++) stack[depth] = data.stacks[at++];
  if (guessed) byFramePointers.add(stacks.length);
  stacks.push(stack);
}

/** The places of the views among `Figures`, and how far after its bytes a view's blocks come. */
export const [LIVE, PEAK, ALLOCATED, BLOCKS] = [0, 1, 2, 4];

export const VIEWS = [
  { name: "Live", hint: "Allocated and not yet freed" },
  { name: "Peak", hint: "Live at the moment when its process had the most" },
  { name: "Allocated", hint: "Ever allocated" },
  { name: "Temporary", hint: "Freed almost at once" },
];

/** @type {Record<string, string | undefined>} */
export const DOMAIN_HINTS = {
  heap: "Blocks from the malloc family, at their requested size",
  mapped: "Ranges from mmap, mremap, brk and shmat, whether or not they were touched",
  resident: "Sampled pages, charged to the stack that first touched or copied them",
  torch: "PyTorch's blocks, as torch.cuda.memory_allocated() counts them",
  cuda: "Device memory from CUDA's runtime or driver",
  pinned: "Page-locked host memory from CUDA",
};

/** @param {number} domain */
export function domainName(domain) {
  const { name, device } = data.domains[domain];
  return device ? `${name} on ${device}` : name;
}

/** What a domain's counts are of. @param {number} domain */
export function unitOf(domain) {
  const { name } = data.domains[domain];
  return name === "mapped" ? "range" : name === "resident" ? "page" : "block";
}

/** @param {Process} process @param {number} domain */
export function totalOf(process, domain) {
  return process.totals.find((total) => total.domain === domain);
}

/** Whether its program has ended, by an exit or by an exec. @param {Process} process */
export function hasEnded(process) {
  return process.state === "exited" || process.state === "execed";
}

/** Whether the kernel killed it for lack of memory, or a GPU refused it some. @param {number} process */
export function ranOut(process) {
  return data.processes[process].oomKilled || data.errors.some((error) => error.process === process);
}

/** @param {Process} process */
export function stateOf(process) {
  if (process.oomKilled) return "killed for lack of memory";
  if (process.state !== "exited") return process.state === "execed" ? "exec'd" : process.state;
  if (process.exitCode !== null) return `exited ${process.exitCode}`;
  return process.exitSignal === null ? "exited" : `killed by signal ${process.exitSignal}`;
}
