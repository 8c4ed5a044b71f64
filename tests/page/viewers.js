// Opens exports in the viewers that they are for, with no network, and prints what those make of them.
//
// Usage: viewers.js torch MemoryViz.js PICKLE...
//        viewers.js perfetto FOLDER TRACE QUERY...

import assert from "node:assert/strict";
import { existsSync, readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { join } from "node:path";
import { launch } from "./browser.js";

/** @typedef {import("./browser.js").Page} Page */

/** Only the routes below answer. It counts as secure, as Perfetto needs. */
const ORIGIN = "https://viewer.invalid";

/** Steps through the history of each GPU, and returns how many steps there were. @param {Page} page */
async function showEveryView(page) {
  const [views, devices] = [page.locator("select").nth(1), page.locator("select").nth(2)];
  const painted = () => page.evaluate(() => new Promise((done) => requestAnimationFrame(done)));
  let steps = 0;
  for (const device of await devices.locator("option").allInnerTexts()) {
    await devices.selectOption(device);
    for (const view of ["Active Memory Timeline", "Active Cached Segment Timeline"]) {
      await views.selectOption(view);
      assert.ok(await page.locator("polygon:visible").count(), `${view} is empty`);
    }
    await views.selectOption("Allocator State History");
    await painted();
    for (const event of await page.locator("div > div > div > pre:visible").all()) {
      await event.dispatchEvent("mousedown");
      steps += 1;
    }
    assert.ok(await page.locator("svg rect:visible").count(), "the map of the segments is empty");
  }
  return steps;
}

/** @param {Page} page @param {string[]} args */
async function torch(page, [script, ...pickles]) {
  const d3 = createRequire(import.meta.url).resolve("d3/dist/d3.min.js");
  await page.route(`${ORIGIN}/`, (route) => route.fulfill({ contentType: "text/html", body: "<!doctype html>" }));
  await page.route(`${ORIGIN}/MemoryViz.js`, (route) => route.fulfill({ path: script }));
  // It imports d3 and its parts from a CDN.
  await page.route(/\/d3[\w-]*@/, async (route) => {
    const names = await page.evaluate("Object.keys(d3).filter((name) => name !== 'event').join()");
    const headers = { "access-control-allow-origin": "*" };
    // d3 changes `event` for each event, which a copy would miss.
    const body = `export const {${names}} = globalThis.d3;
      export const event = new Proxy({}, { get: (_, key) => d3.event[key]?.bind?.(d3.event) ?? d3.event[key] });`;
    await route.fulfill({ contentType: "text/javascript", headers, body });
  });
  const steps = [];
  for (const pickle of pickles) {
    await page.goto(ORIGIN);
    await page.addScriptTag({ path: d3 });
    await page.evaluate(
      async ([script, base64]) =>
        (await import(script)).add_local_files([{ name: "ours", base64 }], "Active Memory Timeline"),
      [`${ORIGIN}/MemoryViz.js`, readFileSync(pickle, "base64")],
    );
    steps.push(await showEveryView(page));
  }
  return steps;
}

/** The first column of a query's rows. @param {Page} page @param {string} query */
function ask(page, query) {
  return page.evaluate(async (query) => {
    const result = await /** @type {any} */ (window).app.trace.engine.query(query);
    const values = [];
    for (const row = result.iter({}); row.valid(); row.next()) values.push(row.get(result.columns()[0]));
    return values.map((value) => (typeof value === "bigint" ? Number(value) : value));
  }, query);
}

/** @param {Page} page @param {string[]} args */
async function perfetto(page, [folder, trace, ...queries]) {
  await page.context().route(`${ORIGIN}/**`, (route) => {
    const path = join(folder, new URL(route.request().url()).pathname);
    return existsSync(path) ? route.fulfill({ path }) : route.abort();
  });
  await page.goto(`${ORIGIN}/index.html?testing=1`);
  await page.locator("input.trace_file").setInputFiles(trace);
  await page.waitForFunction(() => /** @type {any} */ (window).app.trace);
  assert.deepEqual(await ask(page, "select name from stats where severity != 'info' and value > 0"), []);
  const answers = [];
  for (const query of queries) answers.push(await ask(page, query));
  return answers;
}

const [viewer, ...args] = process.argv.slice(2);
const browser = await launch();
try {
  const page = await browser.newPage({ serviceWorkers: "block" });
  /** @type {string[]} */
  const faults = [];
  page.setDefaultTimeout(120_000);
  page.on("pageerror", (error) => faults.push(String(error.stack)));
  await page.context().route("**", (route) => route.abort());
  try {
    console.log(JSON.stringify(await (viewer === "torch" ? torch : perfetto)(page, args)));
  } finally {
    assert.deepEqual([...new Set(faults)], []);
  }
} finally {
  await browser.close();
}
