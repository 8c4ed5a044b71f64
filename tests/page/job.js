// What a reader does with the reports of the made-up job in tests/e2e/page/job.rs, and must see.

import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { fileURLToPath } from "node:url";
import { drawn } from "./browser.js";
import { HOSTILE, box, chooseView, hasNoForeignElement, press, shows } from "./steps.js";

/** @typedef {import("./browser.js").Page} Page */

const LEAK = "remember_every_request";

/** Whether the element is in the window, with nothing on top of it. @param {Page} page @param {string} selector */
function isInSight(page, selector) {
  return page
    .locator(selector)
    .first()
    .evaluate((element) => {
      const { left, right, top, bottom } = element.getBoundingClientRect();
      const y = Math.min(top + 6, (top + bottom) / 2);
      return [left + 1, right - 1].every((x) => element.contains(document.elementFromPoint(x, y)));
    });
}

/** As if it were typed into the tab that has the report. @param {Page} page @param {string} address */
async function visit(page, address) {
  await page.evaluate((address) => location.assign(address), address);
  await drawn(page);
}

/** @param {Page} page @param {string[]} keys */
async function type(page, ...keys) {
  for (const key of keys) await page.keyboard.press(key);
}

/** @param {Page} page */
async function leadsWithFindings(page) {
  await shows(page, ".finding >> nth=0", "Leak The workers leak 300 MiB", HOSTILE, "python3 pid 1072 1073 1074");
  await hasNoForeignElement(page);
  await shows(page, "#heading", "All processes", "largest peak RSS 512 MiB");
  await shows(page, "#views [aria-pressed=true]", "Peak");
  await shows(page, ".tile[aria-pressed=true]", "resident");

  await page.locator(".finding").first().getByRole("button", { name: "Stack" }).click();
  const shortened =
    /^inner_1 \S+:1 … 28 library frames inner_30 .*remember.*:1234 … 25 library frames main train.py:90$/;
  await shows(page, ".finding .stack >> nth=0", shortened);
  await press(page, "… 28 library frames");
  await shows(page, ".finding .stack >> nth=0", "inner_17");

  await page.getByRole("link", { name: "Go to its line" }).last().click();
  await shows(page, "h1", "python3 train.py");
  await shows(page, ".opened", "300 MiB", "load");
  assert.ok(await isInSight(page, ".opened .stack"));
  await page.locator(".finding").getByRole("link", { name: "1073" }).click();
  await shows(page, "#heading", "1073");
}

/** @param {Page} page */
async function chargesOwnLines(page) {
  await visit(page, "#view=0");
  await shows(page, "tr.line >> nth=0", LEAK, "300 MiB");
  await shows(page, "tr.line >> nth=3", "tiny", "56.2 KiB");
  await press(page, "Python line");
  await shows(page, "tr.line >> nth=0", "inner_1", "375 MiB");
  await press(page, "Own code");
  await shows(page, ".box >> nth=2", LEAK);
}

/** @param {Page} page */
async function foldsNoise(page) {
  await visit(page, "#");
  const rows = await page.locator(".process").allInnerTexts();
  assert.match(rows.slice(0, 5).join().replace(/\s+/g, " "), /^All.*train\.py.*OOM ?1074.*1072.*1073/);
  assert.equal(rows.length, 45);
  await shows(page, ".minor", "31 wrappers and small helpers (sed ×29, bash, ldconfig)");
  assert.equal(await page.locator(".badge.gaps").count(), 2);
  assert.equal((await page.locator("#alerts").textContent())?.split("--heap off").length, 2);
  await shows(page, ".alert.gaps", /libfast.so has no symbols ?python3 pid 1031 1 more of this kind$/);
  await page.getByText("1 gap of wrappers and small helpers").click();
  await shows(page, ".alert.notes", /ldconfig has no symbols ?ldconfig pid 1001/);
  await page.click(".minor");
  assert.equal(await page.locator(".process").count(), 76);
  await page.click(".minor");

  await page.locator("#timeline .legend").getByRole("link", { name: "1072" }).click();
  await shows(page, "#heading", "peak RSS 512 MiB");
  await shows(page, "#footprint", "Inherited 309 MiB", "Live heap 21.0 MiB", "spare ≥ 100 MiB");
  await shows(page, ".pin", /90.0 MiB is pinned by 1.00 MiB in 4,000 blocks ?open_session/);
}

/** @param {Page} page */
async function keepsHistoryAndLinks(page) {
  await visit(page, "#");
  await page.locator(".process", { hasText: "1072" }).click();
  await press(page, "copied");
  await page.locator("#search").pressSequentially("read");
  const link = page.url();
  await page.goBack();
  assert.equal(await page.inputValue("#search"), "");
  await shows(page, "#summary", "5.00 MiB of copied resident");
  await page.goBack();
  await shows(page, "#summary", "125 MiB of resident");
  await page.goBack();
  await shows(page, "h1", "All processes");
  await page.goForward();
  await shows(page, "#heading", "1072");

  await visit(page, link);
  await shows(page, "#summary", "5.00 MiB of copied resident", "5.00 MiB matches");
  await page.reload();
  await drawn(page);
  await shows(page, "#summary", "5.00 MiB of copied resident", "5.00 MiB matches");
  await visit(page, "#process=999&domain=-3&view=x&kind=none&zoom=1e9,,7&open=99999&charge=constructor");
  await shows(page, "#summary", "1.05 GiB of resident");
}

/** @param {Page} page */
async function searchesWhatIsOutOfSight(page) {
  await visit(page, "#view=0");
  await page.fill("#search", "decode");
  await shows(page, ".found", "40 stacks match, with no bytes in this view");
  await page.fill("#search", "activations");
  await page.locator(".found").getByRole("link", { name: "torch on cuda:0" }).click();
  await shows(page, ".found", "200 MiB matches");

  await visit(page, "#view=0");
  assert.equal(await box(page, "inner_17").count(), 0);
  await page.fill("#search", "inner_17");
  await shows(page, ".box.hit", "inner_17");
  await page.locator("tr.line").first().click();
  await shows(page, ".opened .hit", "inner_17");
  await press(page, "Own code");
  await shows(page, ".box.hides", LEAK);
  await press(page, "All frames");
  await page.fill("#search", "tiny");
  await shows(page, ".box.hides", /^outer_1\D/);
  await page.fill("#search", "/srv/app/train.py:30");
  await shows(page, ".found", "60.0 MiB matches");
}

/** @param {Page} page */
async function worksByKeyboard(page) {
  await visit(page, "#");
  await page.reload();
  await drawn(page);
  await type(page, "Tab", "Enter");
  await shows(page, ":focus", "decode");
  await page.reload();
  await drawn(page);
  await type(page, "Tab", "Tab", "Tab", "Enter");
  await shows(page, ":focus", LEAK);
  await shows(page, ".opened h3", /^300 MiB .* pid 1072 1073 1074$/);

  assert.equal(await page.locator("nav button:not([tabindex='-1']), .box:not([tabindex='-1'])").count(), 2);
  await page.locator(".process").first().focus();
  await type(page, "ArrowDown", "ArrowDown", "Enter");
  await shows(page, "#heading", "1074");
  await page.locator(".box.root").focus();
  await type(page, "ArrowDown");
  await shows(page, "#tip", "main");

  await type(page, "/", "c", "a", "c", "Enter");
  await shows(page, ":focus", "cache");
  await type(page, "/", "Escape");
  assert.equal(await page.inputValue("#search"), "");
  assert.equal(await page.locator("#search:focus").count(), 0);

  await page.setViewportSize({ width: 1280, height: 300 });
  await page.locator(".line button").last().focus();
  for (let stop = 0; stop < 24; stop++) {
    await type(page, "Shift+Tab");
    if (await page.locator("#explorer :focus").count())
      assert.ok(await isInSight(page, ":focus"), `stop ${stop} is hidden`);
  }
}

/** @param {Page} page */
async function fitsAnyWidth(page) {
  await visit(page, "#view=0");
  for (const width of [1280, 900, 420]) {
    await page.setViewportSize({ width, height: 800 });
    await drawn(page);
    await page
      .locator("tr.line")
      .first()
      .evaluate((line) => line.scrollIntoView({ block: "center" }));
    const isEndShown = await page
      .locator("tr.line bdi")
      .first()
      .evaluate((place) => {
        const { right, top } = place.getBoundingClientRect();
        return document.elementFromPoint(right - 2, top + 6) === place;
      });
    assert.ok(isEndShown, `no line number at ${width}`);
    assert.ok(await isInSight(page, "tr.line .leads"), `no bytes at ${width}`);
    await shows(page, "tr.line >> nth=0", ":1234", "300 MiB");
    assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth), `too wide for ${width}`);
  }
  await page.locator("tr.line").first().click();
  await shows(page, ".opened", "Peak 300 MiB");
  await page.setViewportSize({ width: 1280, height: 800 });
}

/** @param {Page} page */
async function choosesBlocks(page) {
  await page.setViewportSize({ width: 1280, height: 500 });
  await page
    .locator(".strip")
    .first()
    .click({ position: { x: 5, y: 5 } });
  await shows(page, ".chosen", "Block of 4.00 MiB", "weights");
  assert.ok(await isInSight(page, ".chosen .charged"));
  const [strip, marker] = [
    await page.locator(".strip").first().boundingBox(),
    await page.locator(".marker").boundingBox(),
  ];
  assert.ok(strip && marker && marker.x === strip.x && Math.abs(marker.width - strip.width / 2) < 1);

  await page.locator(".tile").last().focus();
  for (let tabs = 0; !(await page.locator(".strip:focus").count()); tabs++) {
    assert.ok(tabs < 10, "Tab does not reach the segments");
    await type(page, "Tab");
  }
  await type(page, "ArrowDown", "ArrowRight", "ArrowRight");
  await shows(page, ".chosen", "Block of 2.00 MiB", "at 0x800000", "activations");
  assert.equal(await page.locator(".marker").count(), 1);
  await page.locator("#gpu .legend").getByRole("link", { name: "activations" }).click();
  await shows(page, ".opened", "200 MiB", "activations");
}

/** In its styles, its markup, its data and its script. @param {Page} page */
async function saysThatItWasCutShort(page) {
  const file = fileURLToPath(page.url());
  const whole = readFileSync(file, "utf8");
  for (const text of ["--accent", "<main>", "H4sI", "function drawFlame"]) {
    writeFileSync(file, whole.slice(0, whole.indexOf(text) + 20));
    await page.reload();
    await shows(page, "body", "the file was cut short");
  }
  writeFileSync(file, whole);
  await page.reload();
  await drawn(page);
}

/** @type {Record<string, (page: Page) => Promise<void>>} */
export const JOB_SCENES = {
  async job(page) {
    await leadsWithFindings(page);
    await chargesOwnLines(page);
    await foldsNoise(page);
    await keepsHistoryAndLinks(page);
    await searchesWhatIsOutOfSight(page);
    await worksByKeyboard(page);
    await fitsAnyWidth(page);
  },

  async jobGpu(page) {
    await shows(page, "#findings", "Nothing stands out.");
    await shows(page, "#heading", "1074");
    await shows(page, "#gpu", "600 MiB allocated of 800 MiB reserved");
    await page.locator(".process", { hasText: "train.py" }).click();
    assert.ok(await page.locator("#gpu").isHidden());
    await page.locator(".process", { hasText: "All processes" }).click();
    await shows(page, "#gpu", "600 MiB allocated");
    await page.locator(".tile", { hasText: "resident" }).click();
    await page.locator(".alert.errors").getByRole("link", { name: "pid 1074" }).click();
    await choosesBlocks(page);
    await saysThatItWasCutShort(page);
  },

  async jobDiff(page) {
    await page.locator(".tile", { hasText: "resident" }).click();
    await box(page, "main").hover();
    await shows(page, "#tip", "Before 195 MiB After 375 MiB Change +180 MiB");
    assert.equal(await page.locator("tr.line").count(), 1);
    await press(page, "Show 3 unchanged lines");
    await shows(page, "tr.line >> nth=1", "0 B");
    await chooseView(page, "Peak");
    await box(page, "all").hover();
    await shows(page, "#tip", "Before 895 MiB After 1.05 GiB");
    await page.getByText("2 more of this kind").click();
    await shows(page, ".alert.gaps", /libfast.*before python3, pid 1031 after.*libslow.*pid 1073.*ldconfig, pid 1001/);
    assert.doesNotMatch(await page.locator(".alert.gaps").innerText(), /heap_off/);
  },

  async jobDiffOfOneStack(page) {
    await page.locator(".tile", { hasText: "resident" }).click();
    await shows(page, "#summary", "Before and After lack 75.1 MiB and 75.1 MiB");
  },
};
