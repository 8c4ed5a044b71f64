//! The checks, on made-up crates.

use std::fs;

use cargo_metadata::DependencyKind::{self, Development, Normal};

use super::{
    Location,
    crates::{self, Dependency, Manifest},
    cycles,
    modules::ModuleTree,
    purity,
};

/// The first file is the crate's root.
fn parse(files: &[(&str, &str)]) -> ModuleTree {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let file = folder.path().join(name);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, text).unwrap();
    }
    ModuleTree::parse(folder.path(), &folder.path().join(files[0].0)).unwrap()
}

/// Whether there is a cycle, given that `b` uses `a`.
fn closes_cycle(root: &str, a: &str) -> bool {
    let root = format!("mod a; mod b; {root}");
    let b = "use crate::a::A; pub struct B; pub fn f() {}";
    !cycles::find(&parse(&[("lib.rs", &root), ("a.rs", a), ("b.rs", b)])).is_empty()
}

fn manifest(name: &str, dependencies: &[(&str, DependencyKind)]) -> Manifest {
    let dependencies = dependencies.iter().zip(1..).map(|(&(name, kind), line)| Dependency {
        name: name.into(),
        kind,
        location: Location { file: "Cargo.toml".into(), line },
    });
    Manifest { name: name.into(), dependencies: dependencies.collect() }
}

#[test]
fn a_cycle_of_folders_is_printed_with_a_line_for_each_edge() {
    let tree = parse(&[
        ("lib.rs", "mod a; mod b; #[path = \"other/file.rs\"] mod c;"),
        ("a/mod.rs", "mod x;"),
        ("a/x.rs", "use crate::{\n    b::y::Y,\n};"),
        ("b.rs", "pub mod y;"),
        ("b/y.rs", "\n\nfn f() { super::super::c::f() }"),
        ("other/file.rs", "use crate::a;"),
    ]);
    let expected = "a cycle:
  crate::a -> crate::b, at a/x.rs:2: crate::b::y::Y
  crate::b -> crate::c, at b/y.rs:3: super::super::c::f
  crate::c -> crate::a, at other/file.rs:1: crate::a";
    assert_eq!(cycles::find(&tree), [expected]);
}

#[test]
fn each_cycle_among_a_folders_files_is_found() {
    let tree = parse(&[
        ("lib.rs", "mod folder;"),
        ("folder/mod.rs", "mod a; mod b; mod c;"),
        ("folder/a.rs", "use super::{b, c};"),
        ("folder/b.rs", "use super::a;"),
        ("folder/c.rs", "use crate::folder; fn f() { folder::a::f() }"),
    ]);
    assert_eq!(cycles::find(&tree).len(), 2);
}

#[test]
fn sees_every_way_to_write_a_path() {
    for source in [
        "use crate::b;",
        "use super::{b::{self as other}};",
        "use crate::b::*;",
        "use crate::r#b::B;",
        "fn g() { use crate::b::B; }",
        "fn g() { crate::b::f() }",
        "struct A(Vec<Option<super::b::B>>);",
        "impl From<u8> for crate::b::B {}",
        "fn g() { println!(\"{}\", (1, crate::b::f())) }",
        "fn g() { vec![0..crate::b::f()] }",
        "macro_rules! m { () => { $crate::b::f() } }",
        "macro_rules! m { () => { use crate::{c, b::B}; } }",
        "struct A { #[arg(value_parser = crate::b::f)] field: u8 }",
        "mod inner { use super::super::b; }",
        "use super::*; fn g() { b::f() }",
    ] {
        assert!(closes_cycle("", source), "{source}");
    }
}

#[test]
fn follows_a_parents_re_exports() {
    for (root, source) in [
        ("pub use self::b::B;", "use super::B;"),
        ("use b::B as Renamed;", "fn g(_: crate::Renamed) {}"),
        ("pub use b::*;", "use crate::B;"),
        ("pub use b::*;", "fn g() { crate::B::new() }"),
        ("use b::B;", "use super::*; fn g(_: B) {}"),
        ("use b as alias;", "use crate::alias::B;"),
    ] {
        assert!(closes_cycle(root, source), "{root} {source}");
    }
}

#[test]
fn allows_what_is_no_dependency_on_a_sibling() {
    for (root, source) in [
        ("use a::A; struct Parent(b::B);", "use super::Parent;"),
        ("pub use b::*; struct Parent;", "use super::Parent;"),
        ("pub use b::*; pub use a::*;", "use super::*; fn g(_: Unknown) {}"),
        ("fn b() {}", "use super::b;"),
        ("", "use anyhow::anyhow; use other::b; fn g() { anyhow!(b::f()) }"),
        ("", "use super::*; fn g() { dbg!(x.b) }"),
        ("", "/// See [`crate::b`].\nconst TEXT: &str = \"crate::b\";"),
        ("", "#[cfg(test)] mod tests { use crate::b; }"),
        ("", "mod x { use super::y; } mod y { use super::x; }"),
    ] {
        assert!(!closes_cycle(root, source), "{root} {source}");
    }
}

#[test]
fn a_crate_may_use_only_those_before_it() {
    let dependencies = [("memtrace-proto", Normal), ("anyhow", Normal), ("memtrace-ctl", Development)];
    let violations = crates::out_of_order(&manifest("memtrace-report", &dependencies));
    assert_eq!(violations.len(), 1);
    assert!(violations[0].starts_with("Cargo.toml:3: memtrace-report depends on memtrace-ctl"));
    assert!(crates::out_of_order(&manifest("memtrace-new", &[]))[0].contains("no place in the order"));
}

#[test]
fn the_core_has_no_io_clock_or_thread() {
    let violations = |source| purity::forbidden_paths(&parse(&[("lib.rs", source)]));
    for source in [
        "use std::{fmt, fs};",
        "use std::io::*;",
        "fn f() { ::std::thread::yield_now() }",
        "fn f() { dbg!(std::process::id()) }",
        "use std::time::Instant as Time;",
        "use libc::read;",
        "use std::sync::*; struct S(Arc<Mutex<u8>>);",
    ] {
        assert!(matches!(&violations(source)[..], [only] if only.starts_with("lib.rs:1: ")), "{source}");
    }
    assert!(violations("use std::time::Duration; use crate::process::Process;").is_empty());

    let dependencies = [("rustix", Normal), ("aya-obj", Normal), ("hashbrown", Normal), ("nix", Development)];
    assert_eq!(purity::forbidden_dependencies(&manifest(purity::CRATE, &dependencies)).len(), 2);
}
