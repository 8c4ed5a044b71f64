// Which part of the page is drawn after which change.

import { drawAlerts } from "./alerts.js";
import { byId } from "./dom.js";
import { drawFindings } from "./findings.js";
import { drawFlame } from "./flame.js";
import { drawFootprint } from "./footprint.js";
import { drawGpu } from "./gpu.js";
import { drawHeader } from "./header.js";
import { listenToKeys } from "./keys.js";
import { drawLines, resetLines } from "./lines.js";
import { revealLine } from "./links.js";
import { chosenDomains, drawDomains, drawHeading } from "./overview.js";
import { chosenKinds } from "./scope.js";
import { followAddress, state, update, watch } from "./state.js";
import { drawSummary } from "./summary.js";
import { drawTimeline } from "./timeline.js";
import { drawSearch, drawViews } from "./toolbar.js";
import { drawTree } from "./tree.js";
import { applyWindow } from "./window.js";

/** A process need not have the domain that was chosen for another. The choice holds for the next that has it. */
function settleScope() {
  const domains = chosenDomains();
  state.domain = domains.includes(state.wantedDomain) ? state.wantedDomain : (domains[0] ?? 0);
  if (state.kind !== "" && !chosenKinds().includes(state.kind)) state.kind = "";
}

byId("loading").remove();
byId("page").hidden = false;
followAddress();
drawHeader();
listenToKeys();
addEventListener("resize", () => innerWidth !== state.width && update({ width: innerWidth }));

/** @type {import("./state.js").Key[]} */
const SCOPE = ["process", "domain"];
watch([...SCOPE, "kind"], settleScope);
watch(["search"], drawSearch);
watch([], drawFindings);
watch(["window"], applyWindow);
watch([...SCOPE, "window", "view"], drawTree);
watch(["process"], drawHeading);
watch(["process"], drawAlerts);
watch(["process"], drawFootprint);
watch([...SCOPE, "window", "view"], drawDomains);
watch([...SCOPE, "window", "width"], drawTimeline);
watch(SCOPE, drawGpu);
watch([...SCOPE, "window", "view", "kind"], drawViews);
watch([...SCOPE, "window", "view", "kind", "search"], drawSummary);
watch([...SCOPE, "window", "view", "kind", "search", "inverted", "frames", "zoom", "width"], drawFlame);
watch([...SCOPE, "view"], resetLines);
watch([...SCOPE, "window", "view", "kind", "search", "charge", "open", "width"], drawLines);
if (state.open.length > 0) revealLine(state.open[state.open.length - 1]);
