// What a reader does with each report of tests/e2e/page, and must see. Usage: scenes.js SCENE PAGE [JSON]

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { drawn, withReport } from "./browser.js";
import { JOB_SCENES } from "./job.js";
import { HOSTILE, box, chooseView, hasNoForeignElement, press, shows, widthOf } from "./steps.js";
import { wander } from "./wander.js";

/** @typedef {import("./browser.js").Page} Page */

const [scene, file, jsonFile] = process.argv.slice(2);

/** @param {Page} page */
async function viewsEqualTheJson(page) {
  const { domains } = JSON.parse(readFileSync(jsonFile, "utf8")).processes[0];
  const heap = domains.find((/** @type {{domain: string}} */ it) => it.domain === "heap");
  for (const view of ["Peak", "Allocated", "Temporary", "Live"]) {
    await chooseView(page, view);
    const [size, blocks] = ["bytes", "count"].map((figure) => heap[`${view.toLowerCase()}_${figure}`]);
    const mebibytes = `${(size / 2 ** 20).toPrecision(3)} MiB`;
    await shows(page, "#summary", `${mebibytes} of heap in ${blocks.toLocaleString("en-US")} blocks`);
    await shows(page, ".box.root", mebibytes);
    await shows(page, "tr.line >> nth=0", view === "Live" ? HOSTILE : "spike");
  }
}

/** @param {Page} page */
async function zoomsSearchesAndInverts(page) {
  await box(page, "onerror").hover();
  await shows(page, "#tip", HOSTILE, "<b>.py:11", "40.0 MiB");
  await hasNoForeignElement(page);
  assert.ok(Math.abs((await widthOf(page, "fill_cache")) - 0.19) < 0.02);
  await box(page, "fill_cache").click();
  assert.equal(await widthOf(page, "fill_cache"), 1);
  assert.equal(await box(page, "onerror").count(), 0);
  await page.keyboard.press("Escape");
  assert.equal(await box(page, "onerror").count(), 1);

  await page.keyboard.press("/");
  await page.keyboard.type("<IMG src");
  await shows(page, ".found", "40.0 MiB matches");
  await shows(page, ".box.hit", HOSTILE);
  await shows(page, ".box.missed", "fill_cache");
  assert.equal(await page.locator("tr.line").count(), 1);
  await page.fill("#search", "(no such[");
  await shows(page, ".found", "Nothing matches");
  await page.fill("#search", "");

  await shows(page, ".box >> nth=1", "<module>");
  await press(page, "Python");
  await press(page, "Inverted");
  await shows(page, ".box >> nth=1", HOSTILE);
}

/** @param {Page} page */
async function sortsAndOpensLines(page) {
  const peak = page.locator("th").getByRole("button", { name: "Peak" });
  await peak.click();
  await shows(page, "tr.line >> nth=0", "spike hostile.py:19", "100 MiB");
  await peak.click();
  assert.doesNotMatch(await page.locator("tbody").innerText(), /spike/);
  await page.locator("th").getByRole("button", { name: "Live" }).click();
  await page.locator("tr.line").first().click();
  await shows(page, ".opened", "40.0 MiB in", HOSTILE, "serve hostile.py:24");
  await press(page, "With callees");
  await shows(page, "tr.line:has-text('hostile.py:23')", "serve", "10.0 MiB");
}

/** @type {Record<string, (page: Page) => Promise<void>>} */
const SCENES = {
  ...JOB_SCENES,

  async trace(page) {
    await shows(page, "nav", /python3.*exited 3.*exec'd.*true.*exited 0/, HOSTILE);
    await page.locator(".process", { hasText: "exec'd" }).click();
    await shows(page, "tr.line >> nth=0", "child", "7.00 MiB");
    assert.equal(await page.locator(".mark.exec").count(), 1);
    await page.locator(".process", { hasText: "exited 3" }).click();
    await shows(page, "h1", HOSTILE);
    assert.equal(await page.locator(".mark.exit").count(), 1);
    await shows(page, "#footprint", /Resident set: [\d.]+ MiB/, "Live heap");
    await shows(page, "#timeline", "RSS");
    await shows(page, "#domains", /heap.*resident estimated.*mapped/);
    await viewsEqualTheJson(page);
    await zoomsSearchesAndInverts(page);
    await sortsAndOpensLines(page);
    await hasNoForeignElement(page);

    const background = () => page.evaluate(() => getComputedStyle(document.documentElement).backgroundColor);
    const light = await background();
    await page.click("#theme");
    assert.notEqual(await background(), light);
    await page.reload();
    await drawn(page);
    await shows(page, "#heading", "exited 3");
    await shows(page, "#flame [aria-pressed=true]", "Inverted");
  },

  async diff(page) {
    await shows(page, "#heading", /before.*3 processes.*after/);
    await shows(page, "#summary", /^20\.0 MiB more .* 10\.0 MiB less/);
    await shows(page, "tr.line >> nth=0", HOSTILE, "+20.0 MiB 20.0 MiB 40.0 MiB");
    await shows(page, "tr.line >> nth=1", "fill_cache", "−10.0 MiB 20.0 MiB 10.0 MiB");
    await shows(page, ".tile >> nth=0", "+10.0 MiB");
    assert.ok(Math.abs((await widthOf(page, "onerror")) - 2 / 3) < 0.01);
    await box(page, "fill_cache").hover();
    await shows(page, "#tip", "Before 20.0 MiB After 10.0 MiB");
    await page.locator("tr.line").first().click();
    await shows(page, ".opened", "+20.0 MiB", "serve");
    await hasNoForeignElement(page);
  },

  async gpu(page) {
    await shows(page, ".finding >> nth=0", "Out of memory", "1.95 GiB");
    await page.locator(".finding").first().getByRole("button", { name: "Stack" }).click();
    await shows(page, ".finding .own", "too_much");
    await shows(page, ".alert.notes", "heap_off");
    await page.locator("summary", { hasText: "asked for 1.95 GiB on cuda:0" }).click();
    await shows(page, ".alert.errors", "too_much", "33.0 MiB was held by");
    await page.locator(".tile", { hasText: /torch\s*cuda:0/ }).click();
    await shows(page, "#timeline", "reserved");
    assert.equal(await page.locator(".mark.oom").count(), 1);
    await shows(page, "#gpu", /cuda:0: 40\.0 MiB allocated of [\d.]+ MiB reserved/);
    await page.locator(".strip").first().click();
    await shows(page, ".chosen", "Block of 30.0 MiB", "weights");
  },

  async privatePools(page) {
    await page.locator(".tile", { hasText: /torch\s*cuda:0/ }).click();
    await shows(page, "#gpu", "Unused in private pools 180 MiB", "200 MiB 10% private");
    await shows(page, "#gpu", "GPU 0 · GPU-a0a0a0a0", "context and unseen 300 MiB", "libsleeping.so 6.00 MiB");
    assert.doesNotMatch(await page.locator("#gpu").innerText(), /Awaiting a stream|Free in the pool/);
  },

  async gpuUnchanged(page) {
    await page.locator(".tile", { hasText: /torch\s*cuda:0/ }).click();
    await shows(page, "main", "40.0 MiB → 40.0 MiB", "Nothing changed in this view");
  },

  async everyField(page) {
    await shows(page, "#heading", "killed for lack of memory");
    await page.locator(".process", { hasText: "All processes" }).click();
    await shows(page, "#alerts", "5 events lost", "killed 1 process for lack of memory", HOSTILE);
    await shows(page, "#timeline", "RSS");
    await shows(page, "nav", "2 small processes ended", "4×", "OOM");
    await page.locator(".process", { hasText: "OOM" }).click();
    await chooseView(page, "Live");
    await shows(page, "#heading", "4 identical processes", "node-7", "db.service", "0123456789ab");
    await shows(page, "#footprint", "Resident set: 100 MiB", "Live heap ≤ 50.0 MiB", "Unexplained −2.00 MiB");
    await shows(page, ".tile", "estimated", "≈ 30.0 MiB");
    assert.equal(await page.locator(".mark.oom").count(), 1);
    await page.locator(".chart").hover();
    await shows(page, "#tip", "RSS 100 MiB", "resident ≈ 30.0 MiB");
    await press(page, "copied ≈ 10.0 MiB");
    await shows(page, "#summary", "≈ 10.0 MiB of copied resident in 1 page");
    await page.locator("tr.line").click();
    await shows(page, ".opened", "frame pointers", "incomplete:");
    await hasNoForeignElement(page);
  },

  async version1(page) {
    await chooseView(page, "Live");
    await shows(page, "tr.line >> nth=0", "open_session leaky_workers.c:18", "2,400");
    await page.locator(".process").nth(2).click();
    await shows(page, "#summary", "4.71 MiB");
    assert.ok(await page.locator("#footprint").isHidden());
    await page.locator(".chart").hover({ position: { x: 300, y: 80 } });
    const before = await page.locator("#tip b").innerText();
    await page
      .locator(".chart")
      .dragTo(page.locator(".chart"), { sourcePosition: { x: 700, y: 80 }, targetPosition: { x: 900, y: 80 } });
    await page.locator(".chart").hover({ position: { x: 300, y: 80 } });
    assert.ok(parseFloat(await page.locator("#tip b").innerText()) > parseFloat(before));
    await shows(page, "#summary", /^≤ [\d.]+ MiB of heap/);
  },

  async spikes(page) {
    const [traced] = JSON.parse(readFileSync(jsonFile, "utf8")).processes;
    /** @type {{frames: {function: string}[], allocated_bytes: number, timeline: {start_ns: number[]}}[]} */
    const large = traced.domains[0].stacks.filter((/** @type {any} */ it) => it.allocated_bytes > 5e7);
    const drag = async (/** @type {string} */ name) => {
      const times = large.find((it) => it.frames.some((frame) => frame.function === name))?.timeline.start_ns ?? [];
      const width = ((await page.locator(".chart").boundingBox())?.width ?? NaN) - 76;
      const [sourcePosition, targetPosition] = [times[0] - 2e8, times[1] + 2e8].map((time) => ({
        x: 62 + (width * (time - traced.started_ns)) / (traced.ended_ns - traced.started_ns),
        y: 80,
      }));
      await page.locator(".chart").dragTo(page.locator(".chart"), { sourcePosition, targetPosition });
    };
    // Under load, the finding can be about the resident pages.
    await page.locator(".tile", { hasText: "heap" }).click();
    await drag("export");
    await shows(page, "#summary", /^11[56] MiB of heap .* at the window's peak, at .* Times are to within/);
    await shows(page, "tr.line >> nth=0", "hold", "114 MiB");
    assert.ok((await widthOf(page, "export")) > 0.95);

    await page.reload();
    await drawn(page);
    assert.ok((await widthOf(page, "export")) > 0.95);
    await chooseView(page, "Allocated");
    await shows(page, "#summary", "114 MiB", "allocated from");
    await chooseView(page, "Peak");
    await press(page, "Whole trace");
    assert.ok((await widthOf(page, "enrich")) > 0.95);
    await drag("summarize");
    await shows(page, "tr.line >> nth=0", "191 MiB");
    await page.getByLabel("From").fill("0");
    await page.keyboard.press("Enter");
    await shows(page, "tr.line >> nth=0", "286 MiB");
    await page.goBack();
    await drawn(page);
    assert.ok((await widthOf(page, "summarize")) > 0.95);
  },

  async empty(page) {
    await shows(page, "main", "No process is followed", "No memory was traced");
  },

  async manyStacks(page) {
    await shows(page, "#summary", "in 100,000 blocks");
    await shows(page, "#lines h2", "512 lines");
    await page.fill("#search", "step_777");
    await shows(page, ".found", /MiB matches/);
  },
};

await withReport(file, async (page) => {
  await SCENES[scene](page);
  await wander(page, ["manyStacks", "privatePools"].includes(scene) ? 5 : 120);
});
