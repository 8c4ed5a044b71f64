// The bar at the top: where the data is from, and the theme.

import { comparison, data } from "./data.js";
import { byId, fill, html } from "./dom.js";
import { duration, moment } from "./format.js";

export function drawHeader() {
  const about = comparison
    ? ["Comparison of two snapshots"]
    : [data.host, moment(data.startedUnixMs + data.taken / 1000), `traced for ${duration(data.taken)}`];
  fill("about", ...about.map((text) => text && html("span", {}, text)));
  const main = data.processes.find((process) => !process.isMinor);
  document.title = `${comparison ? "Comparison" : (main?.name.slice(0, 60) ?? "Report")} · memtrace`;

  byId("theme").addEventListener("click", () => {
    const { style } = document.documentElement;
    const isDark = style.colorScheme
      ? style.colorScheme === "dark"
      : matchMedia("(prefers-color-scheme: dark)").matches;
    style.colorScheme = isDark ? "light" : "dark";
  });
}
