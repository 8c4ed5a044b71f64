//! Joining the markup, the styles, the scripts and the data into one file.

use std::io::{self, Write};

use base64::{Engine, engine::general_purpose::STANDARD};
use flate2::{Compression, write::GzEncoder};
use serde::Serialize;

const MARKUP: &str = include_str!("page.html");

/// It comes first and stands alone, so that it runs even if the rest of the file is missing.
const GUARD: &str = include_str!("js/guard.js");

const STYLES: &[&str] = &[
    include_str!("css/theme.css"),
    include_str!("css/layout.css"),
    include_str!("css/findings.css"),
    include_str!("css/charts.css"),
    include_str!("css/stacks.css"),
];

/// Each comes after those that it imports. In the page they are one module, so their names must differ.
const SCRIPTS: &[&str] = &[
    include_str!("js/format.js"),
    include_str!("js/dom.js"),
    include_str!("js/data.js"),
    include_str!("js/opening.js"),
    include_str!("js/address.js"),
    include_str!("js/state.js"),
    include_str!("js/window.js"),
    include_str!("js/scope.js"),
    include_str!("js/series.js"),
    include_str!("js/charge.js"),
    include_str!("js/stack.js"),
    include_str!("js/links.js"),
    include_str!("js/keys.js"),
    include_str!("js/header.js"),
    include_str!("js/findings.js"),
    include_str!("js/remarks.js"),
    include_str!("js/alerts.js"),
    include_str!("js/tree.js"),
    include_str!("js/overview.js"),
    include_str!("js/footprint.js"),
    include_str!("js/marks.js"),
    include_str!("js/plot.js"),
    include_str!("js/timeline.js"),
    include_str!("js/segments.js"),
    include_str!("js/gpu.js"),
    include_str!("js/summary.js"),
    include_str!("js/toolbar.js"),
    include_str!("js/flame.js"),
    include_str!("js/columns.js"),
    include_str!("js/lines.js"),
    include_str!("js/main.js"),
];

/// The page's data as gzipped JSON in Base64. Base64 has no `<`, so no name from a traced process can end the
/// `<script>` element that holds it.
pub struct Packed {
    pub text: String,
    pub unpacked_bytes: usize,
}

impl Packed {
    pub fn new(data: &impl Serialize) -> io::Result<Self> {
        let json = serde_json::to_vec(data)?;
        let mut gzip = GzEncoder::new(Vec::new(), Compression::new(4));
        gzip.write_all(&json)?;
        Ok(Self { text: STANDARD.encode(gzip.finish()?), unpacked_bytes: json.len() })
    }
}

/// A script without its imports, which the page's one module doesn't need.
fn after_imports(script: &str) -> &str {
    let last = script.rsplit_once("\nimport ").and_then(|(_, last)| last.split_once(";\n"));
    last.map_or(script, |(_, rest)| rest)
}

pub fn write(data: &Packed, out: &mut dyn Write) -> io::Result<()> {
    for line in MARKUP.lines() {
        match line.trim() {
            "<!-- guard -->" => writeln!(out, "<script>\n{GUARD}</script>")?,
            "<!-- styles -->" => writeln!(out, "<style>\n{}</style>", STYLES.concat())?,
            "<!-- data -->" => {
                writeln!(out, "<script id=\"data\" type=\"text/plain\">{}</script>", data.text)?
            }
            "<!-- scripts -->" => {
                let module: String = SCRIPTS.iter().map(|script| after_imports(script)).collect();
                writeln!(out, "<script type=\"module\">\n{module}</script>")?;
            }
            _ => writeln!(out, "{line}")?,
        }
    }
    Ok(())
}
