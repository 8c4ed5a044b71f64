// Prints the milliseconds from asking for a report to its first full paint.

import { withReport } from "./browser.js";

await withReport(process.argv[2], async (page, openedIn) => {
  await page.locator(".box.root").waitFor();
  console.log(Math.round(openedIn));
});
