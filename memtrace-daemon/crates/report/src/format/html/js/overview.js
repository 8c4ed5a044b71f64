// The heading of the chosen process, and a tile for each of its domains.

import { ALL, DOMAIN_HINTS, LIVE, PEAK, VIEWS, comparison, data, hasEnded, stateOf, totalOf } from "./data.js";
import { fill, html } from "./dom.js";
import { bytes, count, duration, largest, moment, signed, sum } from "./format.js";
import { chosenProcesses, chosenTotals, isEstimated, roughly } from "./scope.js";
import { sample, spanOf, sparkline, tracksOf } from "./series.js";
import { state, update } from "./state.js";
import { hasWindow } from "./window.js";

/** @param {string} name @param {string} text */
function chip(name, text) {
  return html("span.chip", {}, name && html("span.muted", {}, `${name} `), text);
}

/** @param {string} title @param {import("./dom.js").Child[]} chips */
function headline(title, ...chips) {
  return html("div.headline", {}, html("h1", { title }, title), ...chips);
}

export function drawHeading() {
  if (comparison) {
    const sides = comparison.sides.map((side) =>
      chip(side.name, `${side.host}, ${moment(side.takenUnixMs)}, ${count(side.processes, "process", "processes")}`),
    );
    return fill("heading", headline("What grew and what shrank", ...sides));
  }
  if (state.process === ALL) {
    const running = sum(data.processes, (process) => (process.state === "running" ? process.copies : 0));
    const ended = sum(data.processes, (process) => process.copies) - running + data.folded.processes;
    const title = data.processes.length > 0 ? "All processes" : "No process is followed";
    const peakRss = largest(data.processes, (process) => process.peakRss ?? 0);
    return fill(
      "heading",
      headline(
        title,
        running > 0 && chip("", `${running} running`),
        ended > 0 && chip("", `${ended} ended`),
        peakRss > 0 && chip("largest peak RSS", bytes(peakRss)),
      ),
    );
  }
  const process = data.processes[state.process];
  const { from, to } = spanOf([process]);
  fill(
    "heading",
    headline(
      process.name,
      chip("pid", String(process.pid)),
      chip("", stateOf(process)),
      process.peakRss !== null && chip("peak RSS", bytes(process.peakRss)),
      chip("traced for", duration(to - from)),
      process.copies > 1 && chip("sum of", `${process.copies} identical processes`),
      ...process.labels.map(([name, text]) => chip(name, text)),
    ),
    process.command !== process.name && html("p.command", { title: process.command }, process.command),
  );
}

/** @param {number} domain */
function figuresOfTile(domain) {
  const about = roughly(domain);
  if (comparison) {
    const [before, after] = comparison.sides.map((side) => side.totals[domain][state.view]);
    const change = html(
      `b.${after > before ? "grew" : after < before ? "shrank" : "same"}`,
      {},
      about + signed(after - before),
    );
    return [
      html("span.figure", {}, change, VIEWS[state.view].name.toLowerCase()),
      html("span.muted", {}, `${bytes(before)} → ${bytes(after)}`),
    ];
  }
  const [totals, processes] = [chosenTotals(domain), chosenProcesses()];
  const failed = sum(totals, (total) => total.failed);
  const peak = roughly(domain, PEAK) + bytes(largest(totals, (total) => total.figures[PEAK]));
  const tracks = tracksOf(processes, (process) => totalOf(process, domain)?.timeline);
  const areSummed = processes.some((process) => process.copies > 1 && totalOf(process, domain));
  const live = roughly(domain, LIVE) + bytes(sum(totals, (total) => total.figures[LIVE]));
  const liveName = processes.every(hasEnded) && !hasWindow() ? "not freed" : "live";
  const peakName = `${totals.length > 1 ? `largest ${areSummed ? "group's " : ""}` : ""}${areSummed ? "peaks" : "peak"}`;
  const onPeak = state.view === PEAK;
  return [
    html("span.figure", {}, html("b", {}, onPeak ? peak : live), onPeak ? peakName : liveName),
    html(
      "span.muted",
      {},
      onPeak ? `${live} ${liveName}` : `${peakName} ${peak}`,
      failed > 0 && ` · ${count(failed, "call")} failed`,
    ),
    sparkline(sample(tracks, spanOf(processes), 80)),
  ];
}

/** The domains that there is something to say about. */
export function chosenDomains() {
  return [...data.domains.keys()].filter((domain) => comparison || chosenTotals(domain).length > 0);
}

export function drawDomains() {
  const tiles = chosenDomains().map((domain) => {
    const { name, device } = data.domains[domain];
    const attributes = {
      "aria-pressed": domain === state.domain,
      "data-key": `domain ${domain}`,
      title: DOMAIN_HINTS[name],
    };
    return html(
      "button.tile",
      { ...attributes, onclick: () => update({ domain }) },
      html(
        "span.name",
        {},
        name,
        device && html("span.tag", {}, device),
        isEstimated(domain) && html("span.tag", {}, "estimated"),
      ),
      ...figuresOfTile(domain),
    );
  });
  const layers = "Domains are layers over the same bytes, so they don't add up.";
  fill("domains", tiles.length > 0 && html("div.tiles", {}, ...tiles), tiles.length > 1 && html("p.muted", {}, layers));
}
