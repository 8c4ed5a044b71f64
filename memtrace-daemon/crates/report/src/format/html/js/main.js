// Which part of the page is drawn after which change.

import { drawAlerts } from "./alerts.js";
import { byId } from "./dom.js";
import { drawFlame } from "./flame.js";
import { drawFootprint } from "./footprint.js";
import { drawGpu } from "./gpu.js";
import { drawHeader } from "./header.js";
import { drawLines, resetLines } from "./lines.js";
import { chosenDomains, drawDomains, drawHeading } from "./overview.js";
import { readAddress, state, update, watch } from "./state.js";
import { drawTimeline, resetTimeline } from "./timeline.js";
import { drawSummary, drawViews, listenToKeys } from "./toolbar.js";
import { drawTree } from "./tree.js";

/** A process need not have the domain that was chosen for another. */
function settleDomain() {
  const domains = chosenDomains();
  if (!domains.includes(state.domain)) state.domain = domains[0] ?? state.domain;
}

byId("loading").remove();
byId("page").hidden = false;
readAddress();
drawHeader();
listenToKeys();
addEventListener("resize", () => innerWidth !== state.width && update({ width: innerWidth }));

/** @type {import("./state.js").Key[]} */
const SCOPE = ["process", "domain"];
watch(["process"], settleDomain);
watch([...SCOPE, "view"], drawTree);
watch(["process"], drawHeading);
watch(["process"], drawAlerts);
watch(["process"], drawFootprint);
watch([...SCOPE, "view"], drawDomains);
watch(["process"], resetTimeline);
watch([...SCOPE, "width"], drawTimeline);
watch(SCOPE, drawGpu);
watch([...SCOPE, "view", "kind"], drawViews);
watch([...SCOPE, "view", "kind", "search"], drawSummary);
watch([...SCOPE, "view", "kind", "search", "inverted", "onlyPython", "zoom", "width"], drawFlame);
watch([...SCOPE, "view"], resetLines);
watch([...SCOPE, "view", "kind", "search"], drawLines);
