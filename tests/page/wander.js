// Points at and clicks a page's controls in a seeded random order. No state that this reaches may show a non-value.

import assert from "node:assert/strict";

/** @param {import("./browser.js").Page} page @param {number} clicks */
export async function wander(page, clicks) {
  const found = await page.evaluate((clicks) => {
    const selectors = [
      "nav button",
      ".tile",
      ".choice button",
      ".box",
      "th button, tr.line",
      ".link, .more, .toggle, .minor",
      "summary, .strip, .chart",
    ];
    for (let click = 0, seed = 7; click < clicks; click++) {
      seed = (seed * 48271) % 2147483647;
      const groups = selectors.map((it) => document.querySelectorAll(it)).filter((group) => group.length > 0);
      const group = groups[seed % groups.length];
      const control = group[(seed >> 8) % group.length];
      const { x, y, width } = control.getBoundingClientRect();
      for (const type of ["mousemove", "click"]) {
        control.dispatchEvent(
          new MouseEvent(type, { bubbles: true, cancelable: true, clientX: x + width / 2, clientY: y + 5 }),
        );
      }
      const markup = [...document.querySelectorAll("#page, #tip")].map((it) =>
        new XMLSerializer().serializeToString(it),
      );
      const fault = /\b(NaN|undefined|Infinity|null)\b|\[object /.exec(markup.join());
      if (fault) return fault.input.slice(Math.max(0, fault.index - 80), fault.index + 20);
    }
    return "";
  }, clicks);
  assert.equal(found, "");
}
