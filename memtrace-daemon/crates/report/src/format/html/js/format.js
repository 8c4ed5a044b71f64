// Numbers as people read them, and as the text report writes them.

/** A tie goes to the even digit, as in the findings and the text report. @param {number} value @param {number} decimals */
function fixed(value, decimals) {
  const scaled = value * 10 ** decimals;
  return (scaled % 2 === 0.5 ? Math.floor(scaled) / 10 ** decimals : value).toFixed(decimals);
}

/** Three significant digits, in binary units. @param {number} size @returns {string} */
export function bytes(size) {
  if (size < 0) return `−${bytes(-size)}`;
  let value = size;
  for (const unit of ["B", "KiB", "MiB", "GiB", "TiB", "PiB"]) {
    const decimals = unit === "B" || value >= 99.95 ? 0 : value >= 9.995 ? 1 : 2;
    if (value < 999.5) return `${fixed(value, decimals)} ${unit}`;
    value /= 1024;
  }
  return `${value.toFixed(2)} EiB`;
}

/** @param {number} value */
export function number(value) {
  return value.toLocaleString("en-US").replace("-", "−");
}

/** @param {number} change @param {(value: number) => string} format */
export function signed(change, format = bytes) {
  return (change > 0 ? "+" : "") + format(change);
}

/** @param {number} value @param {string} one */
export function count(value, one, many = `${one}s`) {
  return `${number(value)} ${Math.abs(value) === 1 ? one : many}`;
}

/** Never rounds a part to nothing or to the whole. @param {number} part @param {number} whole */
export function percent(part, whole) {
  const share = whole > 0 ? (100 * part) / whole : 0;
  if (share > 0 && share < 0.1) return "<0.1%";
  if (share > 99.9 && share < 100) return ">99.9%";
  return `${Number(share.toFixed(1))}%`;
}

/** To within `precision`, which is about three digits unless it is given. @param {number} microseconds */
export function duration(microseconds, precision = microseconds / 100) {
  if (microseconds === 0) return "0";
  const digits = (/** @type {number} */ unit) => Math.min(6, Math.max(0, Math.ceil(Math.log10(unit / precision))));
  if (microseconds < 1e6) return `${Number((microseconds / 1e3).toFixed(digits(1e3)))} ms`;
  const seconds = Number((microseconds / 1e6).toFixed(digits(1e6)));
  /** @type {[number, string][]} */
  const parts = [
    [Math.floor(seconds / 86400), "d"],
    [Math.floor(seconds / 3600) % 24, "h"],
    [Math.floor(seconds / 60) % 60, "min"],
    [precision < 60e6 ? Number((seconds % 60).toFixed(6)) : 0, "s"],
  ];
  return parts.flatMap(([value, unit]) => (value > 0 ? `${value} ${unit}` : [])).join(" ");
}

/** @param {number} unixMs */
export function moment(unixMs) {
  return `${new Date(unixMs).toISOString().slice(0, 19).replace("T", " ")} UTC`;
}

/** @template T @param {T[]} items @param {(item: T) => number} value */
export function sum(items, value) {
  return items.reduce((total, item) => total + value(item), 0);
}

/** @template T @param {T[]} items @param {(item: T) => number} value */
export function largest(items, value) {
  return items.reduce((most, item) => Math.max(most, value(item)), 0);
}

/** @template T @param {T[]} items @param {(item: T) => string} keyOf */
export function grouped(items, keyOf) {
  /** @type {Map<string, T[]>} */
  const groups = new Map();
  for (const item of items) groups.get(keyOf(item))?.push(item) ?? groups.set(keyOf(item), [item]);
  return [...groups.values()];
}
