// Opens a report in headless Chromium, and fails if it logs an error or asks for anything but itself.

import assert from "node:assert/strict";
import { pathToFileURL } from "node:url";
import { chromium } from "playwright-core";

/** @typedef {import("playwright-core").Page} Page */

export function launch() {
  return chromium.launch({
    executablePath: process.env.CHROMIUM,
    // Chromium has no sandbox for root.
    chromiumSandbox: process.getuid?.() !== 0,
    args: ["--disable-gpu", "--disable-quic"],
  });
}

/**
 * `use` gets the page once it is drawn, and the milliseconds that this took.
 * @param {string} file @param {(page: Page, openedIn: number) => Promise<void>} use
 */
export async function withReport(file, use) {
  const browser = await launch();
  try {
    const page = await browser.newPage({ viewport: { width: 1400, height: 1000 } });
    const address = pathToFileURL(file).href;
    /** @type {string[]} */
    const faults = [];
    page.setDefaultTimeout(60_000);
    page.on("console", (message) => ["error", "warning"].includes(message.type()) && faults.push(message.text()));
    page.on("pageerror", (error) => faults.push(String(error.stack)));
    page.on("dialog", (dialog) => faults.push(`a dialog: ${dialog.message()}`) && dialog.dismiss());
    page.on("request", (request) => {
      const url = request.url();
      if (url.split("#")[0] !== address && !url.startsWith("data:")) faults.push(`a request for ${url}`);
    });
    try {
      await page.goto(address);
      await drawn(page);
      await use(page, await page.evaluate(() => performance.now()));
    } finally {
      assert.deepEqual([...new Set(faults)], []);
    }
  } finally {
    await browser.close();
  }
}

/** Waits until the page has its content, and has painted it. @param {Page} page */
export async function drawn(page) {
  await page.waitForFunction(() => !document.getElementById("loading"));
  await page.evaluate(() => new Promise((done) => requestAnimationFrame(() => setTimeout(done))));
}
