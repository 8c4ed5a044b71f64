// What the scenes share: finding a page's controls, and checking what it shows.

import assert from "node:assert/strict";

/** @typedef {import("./browser.js").Page} Page */

/** The hostile name, with its control characters spelled out. */
export const HOSTILE = String.raw`</script><img src=x onerror=alert(1)>"';\n\u{1b}[2J\u{202e}<!--`;

/** @param {Page} page @param {string} selector @param {(string | RegExp)[]} expected */
export async function shows(page, selector, ...expected) {
  const text = (await page.locator(selector).allInnerTexts()).join(" ").replace(/\s+/g, " ");
  for (const it of expected) {
    assert.ok(typeof it === "string" ? text.includes(it) : it.test(text), `${selector} lacks ${it}: ${text}`);
  }
}

/** @param {Page} page @param {string} name */
export function press(page, name) {
  return page.getByRole("button", { name, exact: true }).click();
}

/** @param {Page} page @param {string} view */
export function chooseView(page, view) {
  return page.locator("#views").getByRole("button", { name: view }).click();
}

/** @param {Page} page @param {string} text */
export function box(page, text) {
  return page.locator(".box", { hasText: text }).first();
}

/** A box's share of the flame graph's width. @param {Page} page @param {string} text */
export async function widthOf(page, text) {
  const [part, whole] = [await box(page, text).boundingBox(), await page.locator(".boxes").boundingBox()];
  return (part?.width ?? NaN) / (whole?.width ?? NaN);
}

/** @param {Page} page */
export async function hasNoForeignElement(page) {
  assert.equal(await page.locator("img").count(), 0);
  assert.equal(await page.locator("script").count(), 3);
}
