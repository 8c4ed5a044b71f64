// Says so if the page's script, which comes last in the file, never starts.

addEventListener("load", function () {
  if (document.documentElement.dataset.started) return;
  const message = document.getElementById("loading") || document.body;
  message.textContent =
    "This report can't be opened: the file was cut short, or the browser is too old. Copy or write it again.";
});
