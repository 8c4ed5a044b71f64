// The data of a page, as the Rust beside this folder writes it. Times are microseconds since tracing began.

/** The bytes of each view (live, peak, allocated, temporary), then its blocks. */
type Figures = number[];

/** Bytes over time: for each interval in which they changed, its start, their maximum and their last value. */
interface Series {
  width: number;
  start: number[];
  max: number[];
  end: number[];
}

/** A gap or a note. */
interface Remark {
  kind: string;
  detail: string;
}

/** The same, with all the processes that have it. */
interface SharedRemark extends Remark {
  /** The largest first. Empty if it is about the trace as a whole, or about processes that are no longer listed. */
  processes: number[];
  /** Their programs and pids in words, for a comparison, which lists no processes. */
  who: string;
}

interface Remarks {
  /** Those of the largest processes come first. */
  gaps: SharedRemark[];
  /** The options that the user chose, and that leave something out. */
  choices: SharedRemark[];
}

interface Finding {
  kind: string;
  text: string;
  /** Those that the page has, the most affected first. */
  processes: number[];
  domain: number | null;
  /** Outermost first. */
  frames: PackedFrame[];
  /** Where among them the line is that the text names. */
  ownFrame: number | null;
}

/** Live bytes and blocks, then the same for what was allocated, then for what was temporary. */
type Level = number[];

/** The times between two changes of a domain at which its stacks' figures are known. */
interface Moments {
  /** Whether they stand for the intervals of an old file's timeline, and so have upper bounds. */
  areBounds: boolean;
  from: number[];
  /** The last moment has none: it is the present. */
  until: number[];
  /** The least that was live since the moment before. */
  low: number[];
  /** The most. */
  high: number[];
  /** The domain's `Level` at each, one after another. */
  levels: number[];
}

/** One domain of one process. */
interface Total {
  domain: number;
  estimated: boolean;
  figures: Figures;
  failed: number;
  reserved: number | null;
  kinds: [kind: string, live: number][];
  timeline: Series | null;
  /** For each view: "≤", "≥" or "~" if its figures for a window are bounds or estimates; else "". */
  marks: string[];
  peakTime: number;
  moments: Moments | null;
}

/** How a figure relates to the truth. */
type Bound = "estimate" | "atLeast" | "atMost" | "unknown";

/** A stack whose live blocks keep `size` free bytes from going back to the kernel. */
interface Pin {
  process: number;
  size: number;
  live: number;
  blocks: number;
  stack: number | null;
}

interface Footprint {
  rss: number;
  pss: number | null;
  heapLive: number | null;
  heapUntouched: number;
  heapUntouchedBound: Bound;
  allocatorUnused: number;
  allocatorUnusedBound: Bound;
  pinned: number | null;
  otherPrivate: number;
  inherited: number;
  shared: number;
  file: number;
  unexplained: number;
  swapped: number | null;
}

interface Process {
  pid: number;
  parent: number | null;
  program: string;
  name: string;
  command: string;
  state: "running" | "exited" | "execed" | "unfollowed";
  exitCode: number | null;
  exitSignal: number | null;
  oomKilled: boolean;
  started: number;
  ended: number | null;
  /** Whether it is only the moment between a fork and an exec. */
  isPrelude: boolean;
  /** Whether it is a wrapper or a small ended helper. */
  isMinor: boolean;
  /** The peak of its largest domain. */
  size: number;
  copies: number;
  labels: [name: string, text: string][];
  /** Whether it has a gap that the user didn't choose. */
  hasGaps: boolean;
  notes: Remark[];
  peakRss: number | null;
  rss: Series | null;
  footprint: Footprint | null;
  totals: Total[];
}

type Block = [offset: number, size: number, stack: number | null, pending: boolean];

interface Segment {
  address: string;
  stream: string;
  size: number;
  expandable: boolean;
  privatePool: string | null;
  blocks: Block[];
}

/** One GPU, as one process uses it. */
interface Device {
  process: number;
  device: string | null;
  index: number | null;
  uuid: string | null;
  counted: number | null;
  driver: number | null;
  /** What the driver counts beyond our figure. */
  context: number | null;
  outside: [library: string, bytes: number][];
}

/** PyTorch's allocator on one device of one process. */
interface Pool {
  process: number;
  domain: number;
  allocated: number;
  reserved: number | null;
  free: number;
  largestFree: number | null;
  /** Reserved for private pools, and in no block. */
  private: number | null;
  /** Some of `free` may belong there. */
  mayHidePrivate: boolean;
  outside: number | null;
  unseen: number;
  droppedEvents: number;
  reservedTimeline: Series | null;
  segments: Segment[];
}

interface OutOfMemory {
  process: number;
  domain: number;
  time: number;
  size: number;
  allocated: number;
  reserved: number;
  stack: number | null;
  holders: { size: number; stack: number | null }[];
}

/** What each stack did in each domain of each process, column by column. */
interface Rows {
  process: number[];
  domain: number[];
  stack: number[];
  kind: string[];
  /** A column for each of the `Figures`. */
  figures: number[][];
  /** The same for the earlier snapshot of a comparison; else the columns are empty. */
  before: number[][];
  /** Of the largest rows. A row's live bytes are the sum of its series. */
  timelines: Record<number, Series[] | undefined>;
  /** Of the largest rows. For each moment at which the row had changed: its index, and then the row's `Level`. */
  samples: Record<number, number[] | undefined>;
}

/** One of the two snapshots of a comparison. */
interface Side {
  name: string;
  host: string;
  takenUnixMs: number;
  processes: number;
  remarks: Remarks;
  /** For each domain. */
  totals: Figures[];
}

type FrameKind = "native" | "inlined" | "python" | "remark";

interface Frame {
  kind: FrameKind;
  name: string;
  location: string;
  file: string;
  module: string;
  /** Whether it only allocates for its caller. */
  isRuntime: boolean;
  /** Whose code it is, from 0 for a runtime's to 4 for the user's. It is `Rank` in model/own. */
  rank: number;
}

type PackedFrame = [
  kind: FrameKind,
  name: string,
  location: string,
  file: string,
  module: string,
  isRuntime: boolean,
  rank: number,
];

interface Packed {
  version: string;
  host: string;
  startedUnixMs: number;
  taken: number;
  /** Where the report begins, and in words, if it was written for a window. */
  began: number;
  window: string | null;
  findings: Finding[];
  /** What to say if there are none. */
  allClear: string;
  remarks: Remarks;
  /** Whether it was written with `--frames all`. */
  hasAllFrames: boolean;
  view: number;
  domains: { name: string; device: string | null }[];
  processes: Process[];
  /** What stands for the minor processes. */
  minorLine: string | null;
  folded: { processes: number; totals: Total[] };
  comparison: { sides: [before: Side, after: Side]; estimated: boolean[] } | null;
  frames: PackedFrame[];
  /** For each: 1 if by frame pointers, the frames shared with the one before, the number of others, and those. */
  stacks: number[];
  /** The sum of the stacks' depths. */
  calls: number;
  rows: Rows;
  gpus: Pool[];
  devices: Device[];
  errors: OutOfMemory[];
  pins: Pin[];
  merged: string[];
}
