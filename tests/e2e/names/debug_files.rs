//! Names that are outside the binary or packed inside it, and what a report says when they can't be found.

use super::{
    NAMES_ONLY, NO_NAMES, assert_lacking, assert_whole, block, builds::assert_cpp_is_named, chain, notes,
    package, process, trace_all,
};
use crate::support::{Report, Sandbox, stdout, tool};

/// As Fedora's find-debuginfo does it: the symbols that are not exported, compressed into a section.
const MINI_DEBUG_INFO: &str = "
    mini() {
        objcopy --only-keep-debug $1 $1.mini; objcopy -S -K fill_cache -K main -K _start $1.mini; xz $1.mini
        strip $1; objcopy --add-section .gnu_debugdata=$1.mini.xz $1
    }";

#[test]
fn each_source_of_symbols_is_used_and_a_damaged_one_hides_no_other() {
    let sandbox = need!(Sandbox::new());
    need!(tool("xz"));
    let script = r#"
        exported=-Wl,--export-dynamic-symbol=serve
        chain mini $exported; mini mini
        chain bad_mini $exported; strip bad_mini; echo nonsense > junk; objcopy --add-section .gnu_debugdata=junk bad_mini
        chain mini_and_file; cp mini_and_file whole; mini mini_and_file; by_id whole debug
        chain bad_dwarf; objcopy --update-section .debug_info=junk bad_dwarf
        chain bad_dwarf_and_file; cp bad_dwarf_and_file whole; by_id whole debug
        objcopy --update-section .debug_info=junk bad_dwarf_and_file
        chain bad_file; cp bad_file whole; by_link bad_file bad_file.dbg
        objcopy --update-section .debug_abbrev=junk --update-section .debug_info=junk whole; by_id whole debug
        chain bad_table; cp bad_table whole; by_link bad_table bad_table.dbg
        objcopy --update-section .debug_abbrev=junk whole; by_id whole debug
        headless() { dd if=/dev/zero of=$1 bs=1 seek=40 count=8 conv=notrunc; dd if=/dev/zero of=$1 bs=1 seek=60 count=4 conv=notrunc; }
        chain headless $exported; headless headless
        chain headless_and_file; by_id headless_and_file debug; headless headless_and_file
        chain unstripped_copy; cp unstripped_copy debug/; strip unstripped_copy"#;
    package(&sandbox, &format!("{MINI_DEBUG_INFO}\n{script}"));
    let whole = [
        "mini_and_file",
        "bad_dwarf_and_file",
        "bad_file",
        "bad_table",
        "headless_and_file",
        "unstripped_copy",
    ];
    let lacking = [
        ("mini", NAMES_ONLY, "no debug information"),
        ("bad_mini", "? < serve < ?", "it is stripped"),
        ("bad_dwarf", NAMES_ONLY, "is damaged"),
        ("headless", "? < serve < ?", "it is stripped"),
    ];
    let report = trace_all(&sandbox, &["--debug-dir=debug"], &[&whole[..], &lacking.map(|it| it.0)].concat());
    whole.iter().for_each(|name| assert_whole(&report, name));
    lacking.iter().for_each(|(name, expected, why)| assert_lacking(&report, name, expected, why));
}

#[test]
fn debug_files_that_share_a_dwz_file_name_methods_and_inlined_functions() {
    let sandbox = need!(Sandbox::new());
    need!(tool("dwz"));
    let script = r#"
        pair() { for name in $1 $1_twin; do cc -O1 -g -Wl,--defsym=is_$name=1 $P/scopes.cpp -o $name; done; }
        mkdir -p debug/.dwz
        pair debian; dwz -m debug/.dwz/debian.debug -M /usr/lib/debug/.dwz/debian.debug debian debian_twin
        objcopy --compress-debug-sections debug/.dwz/debian.debug; by_id debian debug
        pair fedora; dwz -m debug/.dwz/fedora -M ../../.dwz/fedora fedora fedora_twin; by_id fedora debug
        pair beside; dwz -m common -M common beside beside_twin; by_link beside beside.dbg
        pair standard; dwz --dwarf-5 -m sup -M sup standard standard_twin
        pair lost; dwz -m gone -M gone lost lost_twin; cp sup gone"#;
    package(&sandbox, script);
    let report =
        trace_all(&sandbox, &["--debug-dir=debug"], &["debian", "fedora", "beside", "standard", "lost"]);
    ["debian", "fedora", "beside", "standard"].iter().for_each(|name| assert_cpp_is_named(&report, name));
    let lost = process(&report, "lost");
    assert!(block(lost).functions().contains(&"shop::Shelf::serve()"), "{}", chain(lost));
    assert!(notes(lost, "missing_symbols").contains("needs the dwz file gone"), "{:?}", lost.notes);
}

#[test]
fn what_is_missing_or_stale_gives_no_wrong_line_and_a_note_that_names_it() {
    let sandbox = need!(Sandbox::new());
    let script = r#"
        chain no_dwo -gsplit-dwarf; rm no_dwo*.dwo
        chain stale_dwo -gsplit-dwarf; chain other -gsplit-dwarf -DMOVED; cp other*.dwo stale_dwo*.dwo
        mkdir build; (cd build; chain moved -gsplit-dwarf); mv build/* .; rmdir build
        chain stale_file; by_link stale_file stale.dbg; cp other stale.dbg
        chain no_file; by_link no_file lost.dbg; rm lost.dbg
        chain no_id -Wl,--build-id=none -s
        chain no_g -g0"#;
    package(&sandbox, script);
    let lacking = [
        ("no_dwo", NAMES_ONLY, "no_dwo-chain.dwo was not found"),
        ("stale_dwo", NAMES_ONLY, "is of another build"),
        ("stale_file", NO_NAMES, "stale.dbg is of another build"),
        ("no_file", NO_NAMES, "lost.dbg was not found (build id "),
        ("no_id", NO_NAMES, "has no build id"),
        ("no_g", NAMES_ONLY, "Build it with -g"),
    ];
    let report = trace_all(&sandbox, &[], &[&["moved"], &lacking.map(|it| it.0)[..]].concat());
    assert_whole(&report, "moved");
    lacking.iter().for_each(|(name, expected, why)| assert_lacking(&report, name, expected, why));

    let text = stdout(&mut sandbox.ctl(&["report", "out.memtrace"]));
    assert_eq!(text.matches(" for some frames: ").count(), 3, "{text}");
    let verdict = stdout(&mut sandbox.ctl(&["check", "out.memtrace", "--max-peak=1GB"]));
    assert!(!verdict.contains("for some frames"), "{verdict}");
}

#[test]
fn a_snapshot_that_was_taken_without_symbols_is_named_afterwards() {
    let sandbox = need!(Sandbox::new());
    package(
        &sandbox,
        "chain app; readelf -n app > id; by_id app debug; mkdir -p empty flat root/usr/lib; cp debug/.build-id/*/* flat; cp -R debug root/usr/lib",
    );
    let before = trace_all(&sandbox, &[], &["app"]);
    assert_lacking(&before, "app", NO_NAMES, "--debug-dir");
    let id = block(process(&before, "app")).frames[0].build_id.clone().unwrap();
    assert!(std::fs::read_to_string(sandbox.path("id")).unwrap().contains(&format!("Build ID: {id}\n")));

    let report = |folder| {
        Report::parse(&stdout(&mut sandbox.ctl(&["report", "out.memtrace", "--format=json", folder])))
    };
    for folder in ["--debug-dir=debug", "--debug-dir=flat", "--debug-dir=root"] {
        assert_whole(&report(folder), "app");
    }
    assert_lacking(&report("--debug-dir=empty"), "app", NO_NAMES, "--debug-dir");
    stdout(&mut sandbox.ctl(&["report", "out.memtrace", "--debug-dir=debug", "-o", "out.memtrace"]));
    assert_whole(&sandbox.report(), "app");
}

#[test]
fn a_function_that_the_linker_has_dropped_lends_its_name_to_no_other() {
    let sandbox = need!(Sandbox::new());
    let script = r#"
        echo 'void dropped(void) { __asm__(".fill 65536, 1, 0x90"); }' > dropped.c
        cc -O2 -g -ffunction-sections -Wl,--gc-sections -include dropped.c $P/chain.c -o same_unit
        cc -O2 -g -ffunction-sections -Wl,--gc-sections dropped.c $P/chain.c -o other_unit"#;
    package(&sandbox, script);
    let report = trace_all(&sandbox, &[], &["same_unit", "other_unit"]);
    ["same_unit", "other_unit"].iter().for_each(|name| assert_whole(&report, name));
}
