//! A matrix of compilers, linkers and their options, against llvm-symbolizer.

use serde::Deserialize;

use super::{assert_whole, chain, notes, own_frames, process, run, trace_all};
use crate::support::{Report, Sandbox, stdout, tool};

const LLVM: &str = "/usr/lib/llvm-22/bin";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Answer {
    symbol: Vec<Call>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Call {
    file_name: String,
    line: u32,
}

/// Builds `source` with each command, and traces the programs. One whose name ends with `packed` gets a `.dwp` in place of
/// its `.dwo`.
fn trace_builds(sandbox: &Sandbox, source: &str, builds: &[(&str, &str)]) -> Option<Report> {
    for name in ["clang", "ld.lld", "llvm-dwp", "llvm-symbolizer"] {
        tool(&format!("{LLVM}/{name}"))?;
    }
    for (name, command) in builds {
        run(sandbox, &format!("PATH={LLVM}:$PATH; {command} $P/{source} -o {name}"));
        if name.ends_with("packed") && !command.starts_with("rustc") {
            run(sandbox, &format!("{LLVM}/llvm-dwp -e {name} -o {name}.dwp; rm {name}*.dwo"));
        }
    }
    let report = trace_all(sandbox, &[], &Vec::from_iter(builds.iter().map(|&(name, _)| name)));
    // LLVM no longer reads that form of compression.
    builds
        .iter()
        .filter(|(name, _)| *name != "gcc-zdebug")
        .for_each(|(name, _)| assert_lines_equal_llvms(sandbox, &report, name));
    Some(report)
}

fn assert_lines_equal_llvms(sandbox: &Sandbox, report: &Report, name: &str) {
    let frames = own_frames(process(report, name));
    let frames = Vec::from_iter(frames.into_iter().filter(|it| it.line.is_some()));
    let addresses = frames.iter().filter(|it| !it.inlined).map(|it| format!("{:#x}", it.offset.unwrap()));
    let mut symbolizer = sandbox.command(format!("{LLVM}/llvm-symbolizer"));
    symbolizer.args(["--output-style=JSON", "--no-debuginfod", "--obj", name]).args(addresses);
    let answers: Vec<Answer> = serde_json::from_str(&stdout(&mut symbolizer)).unwrap();
    let theirs = Vec::from_iter(answers.iter().flat_map(|it| &it.symbol).map(|it| (&*it.file_name, it.line)));
    let ours = Vec::from_iter(frames.iter().map(|it| (it.file.as_deref().unwrap(), it.line.unwrap())));
    assert!(ours.len() >= 4 && ours == theirs, "{name}:\n{ours:?}\n{theirs:?}");
    assert_eq!(notes(process(report, name), "missing_symbols"), "", "{name}");
}

#[test]
fn c_has_its_whole_chain_in_every_build() {
    let sandbox = need!(Sandbox::new());
    let builds = [
        ("gcc", "gcc -O2 -g"),
        ("gcc-O0", "gcc -O0 -g"),
        ("gcc-g1", "gcc -O2 -g1 -no-pie"),
        ("gcc-dwarf2", "gcc -O2 -gdwarf-2"),
        ("gcc-dwarf64", "gcc -O2 -g -gdwarf64"),
        ("gcc-lto", "gcc -O2 -g -flto"),
        ("gcc-gold", "gcc -O2 -gdwarf-4 -fuse-ld=gold"),
        ("gcc-zlib", "gcc -O2 -g -gz"),
        ("gcc-zdebug", "gcc -O2 -g -gz=zlib-gnu"),
        ("gcc-5-split", "gcc -O2 -g -gsplit-dwarf"),
        ("gcc-4-split", "gcc -O2 -gdwarf-4 -gsplit-dwarf"),
        ("gcc-4-packed", "gcc -O2 -gdwarf-4 -gsplit-dwarf"),
        ("clang", "clang -O2 -g"),
        ("clang-lines", "clang -O2 -gline-tables-only"),
        ("clang-lld", "clang -O2 -g -fuse-ld=lld -Wl,--compress-debug-sections=zstd"),
        ("clang-one-segment", "clang -O2 -g -fuse-ld=lld -no-pie -Wl,--no-rosegment,--image-base=0x7000000"),
        ("clang-thin", "clang -O2 -g -fuse-ld=lld -flto=thin"),
        ("clang-5-split", "clang -O2 -g -gsplit-dwarf"),
        ("clang-5-packed", "clang -O2 -g -gsplit-dwarf"),
    ];
    let report = need!(trace_builds(&sandbox, "chain.c", &builds));
    builds.iter().for_each(|(name, _)| assert_whole(&report, name));
}

/// The functions of scopes.cpp, with one spelling of lambdas and no parameters or lines.
fn cpp_functions(report: &Report, name: &str) -> Vec<String> {
    let lambda = regex_lite::Regex::new(r"\{lambda[^}]*\}|\$_\d").unwrap();
    let plain = |name: &str| {
        lambda.replace_all(name, "L").replace("(unsigned long)", "").replace("()", "").replace(" const", "")
    };
    own_frames(process(report, name)).iter().map(|it| plain(it.function.as_deref().unwrap_or("?"))).collect()
}

const CPP_FUNCTIONS: [&str; 7] = [
    "shop::Shelf::grab",
    "shop::(anonymous namespace)::Cache::reserve",
    "shop::(anonymous namespace)::fill_cache",
    "shop::Shelf::serve::L::operator::L::operator",
    "shop::Shelf::serve::L::operator",
    "shop::Shelf::serve",
    "main",
];

pub fn assert_cpp_is_named(report: &Report, name: &str) {
    assert_eq!(cpp_functions(report, name), CPP_FUNCTIONS, "{name}: {}", chain(process(report, name)));
}

#[test]
fn lambdas_and_anonymous_namespaces_keep_their_qualified_names() {
    let sandbox = need!(Sandbox::new());
    // Without a library of C++ to load and to inspect, these take less time.
    let builds = [
        ("g++", "gcc -O1 -g"),
        ("g++-O0", "gcc -O0 -g"),
        ("g++-lto", "gcc -O1 -g -flto"),
        ("g++-split", "gcc -O1 -g -gsplit-dwarf"),
        ("clang++", "clang -O1 -g -fno-optimize-sibling-calls"),
        ("clang++-packed", "clang -O1 -g -fno-optimize-sibling-calls -gsplit-dwarf"),
    ];
    let report = need!(trace_builds(&sandbox, "scopes.cpp", &builds));
    builds.iter().for_each(|(name, _)| assert_cpp_is_named(&report, name));
}

#[test]
fn rust_has_its_whole_chain_in_every_build() {
    let sandbox = need!(Sandbox::new());
    let builds = [
        ("rust", "rustc --edition=2024 -O -g"),
        ("rust-lines", "rustc --edition=2024 -O -Cdebuginfo=line-tables-only -Csymbol-mangling-version=v0"),
        ("rust-split", "rustc --edition=2024 -O -g -Csplit-debuginfo=unpacked"),
        ("rust-packed", "rustc --edition=2024 -O -g -Csplit-debuginfo=packed"),
    ];
    let report = need!(trace_builds(&sandbox, "chain.rs", &builds));
    for (name, _) in builds {
        let frames = own_frames(process(&report, name));
        let functions = Vec::from_iter(frames.iter().take(4).map(|it| it.function.as_deref().unwrap_or("?")));
        // Tables of lines have only the plain name of a function that is inlined.
        let grab = if name == "rust-lines" { "grab" } else { "chain::grab" };
        assert_eq!(functions, [grab, "chain::fill_cache", "chain::serve", "chain::main"], "{name}");
    }
}
