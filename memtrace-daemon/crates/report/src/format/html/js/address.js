// The reader's choices as the part of the page's address after `#`, and back.

import { ALL, VIEWS, data, frames, hasPython } from "./data.js";
import { OPENING } from "./opening.js";

/** @typedef {import("./opening.js").Choices} Choices */

/** It leaves out what is as at the opening. @param {Partial<Choices>} choices */
export function addressOf(choices) {
  const address = new URLSearchParams();
  for (const key of /** @type {(keyof Choices)[]} */ (Object.keys(OPENING))) {
    const text = String(choices[key] ?? OPENING[key]);
    if (text !== String(OPENING[key])) address.set(key, text);
  }
  return `#${address}`;
}

/** Whatever is missing from it, or makes no sense for this report, is as at the opening. @param {string} address @returns {Choices} */
export function choicesIn(address) {
  const linked = new URLSearchParams(address.slice(1));
  /** @param {string | null} text @param {number} end */
  const isIndex = (text, end, first = 0) => /^-?\d+$/.test(text ?? "") && first <= Number(text) && Number(text) < end;
  /** @param {"process" | "domain" | "view"} key @param {number} end */
  const index = (key, end, first = 0) =>
    isIndex(linked.get(key), end, first) ? Number(linked.get(key)) : OPENING[key];
  /** @param {"zoom" | "open"} key */
  const lines = (key) =>
    (linked.get(key) ?? "")
      .split(",")
      .filter((it) => isIndex(it, frames.length))
      .map(Number);
  /** @template {"frames" | "charge"} K @param {K} key @param {Choices[K][]} options */
  const oneOf = (key, options) =>
    options.find((it) => it === linked.get(key) && (it !== "python" || hasPython)) ?? OPENING[key];
  const times = (/^\d+,\d+$/.exec(linked.get("window") ?? "")?.[0].split(",") ?? []).map(Number);
  return {
    process: index("process", data.processes.length, ALL),
    domain: index("domain", data.domains.length),
    view: index("view", VIEWS.length),
    window: times.length === 2 && times[0] < times[1] && times[0] < data.taken && !data.comparison ? times : [],
    kind: linked.get("kind") ?? "",
    search: linked.get("search") ?? "",
    inverted: linked.get("inverted") === "true",
    frames: oneOf("frames", ["python", "own"]),
    zoom: lines("zoom"),
    charge: oneOf("charge", ["python", "allocating", "every"]),
    open: lines("open"),
  };
}
