//! The size of the HTML report of 100,000 stacks, and how long a browser takes to open it.

use std::{fs, process::Command};

use anyhow::ensure;

use super::{Bench, compare, figure, verdict};
use crate::{
    shell::{Run, compile_c, workspace},
    web,
};

pub fn run(bench: &Bench) -> anyhow::Result<()> {
    web::install()?;
    let page_of = |source: &str, name: &str| {
        bench.traced(&[])?.arg(compile_c(source)?).read()?;
        let blocks = bench.exact_report()?["processes"][0]["domains"][0]["live_count"].as_u64();
        let snapshot = bench.scratch.path().join("last.memtrace");
        let page = bench.scratch.path().join(name);
        Command::new(bench.programs.join("memtracectl"))
            .arg("report")
            .arg(snapshot)
            .arg("-o")
            .arg(&page)
            .run()?;
        anyhow::Ok((page, blocks))
    };
    let (small, _) = page_of("examples/leaky_workers.c", "small.html")?;
    let (large, blocks) = page_of("tests/page/many_stacks.c", "large.html")?;
    ensure!(blocks == Some(100_000), "the books are not exact: {blocks:?}");
    let open = |page| {
        let mut node = Command::new("node");
        figure(node.arg(workspace().join("tests/page/open.js")).arg(page).env("CHROMIUM", web::chromium()?))
    };
    let [_, time] = compare(
        "ms for headless Chromium to open the page and paint it",
        0,
        [("the example", &|| open(&small)), ("100,000 stacks", &|| open(&large))],
    )?;
    let size = fs::metadata(&large)?.len();
    println!("  the page of 100,000 stacks has {:.1} MB", size as f64 / 1e6);
    verdict("under 10 MB", size < 10_000_000);
    verdict("opens within 3 s", time <= 3000.0);
    Ok(())
}
