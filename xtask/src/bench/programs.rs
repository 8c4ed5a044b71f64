//! How much real programs are slowed in each mode, beside heaptrack.

use std::process::Command;

use super::{Bench, Variant, at_most, compare, compare_over, figure, verdict};
use crate::{setup::apt_install, shell::workspace};

/// Enough that a median can tell 2% on a quiet machine.
const ROUNDS_WITH_HEAP_OFF: usize = 41;

/// redis-tools has the server too, and starts no service.
const PACKAGES: &[&str] = &["sqlite3", "g++", "redis-tools"];

/// Each one's name in the script, and its title.
const PROGRAMS: [(&str, &str); 3] = [
    ("sqlite", "ms for SQLite to fill, index and sort 200,000 rows"),
    ("compiler", "ms for g++ -O2 to compile a file"),
    ("redis", "ms for Redis to serve 300,000 pipelined requests"),
];

/// The script times the program, and puts the tracer's words before it.
fn time(bench: &Bench, name: &str, tracer: Option<Command>) -> anyhow::Result<f64> {
    let mut python = Command::new("/usr/bin/python3");
    python.arg(workspace().join("xtask/workloads/programs.py")).arg(name).current_dir(bench.scratch.path());
    figure(python.args(tracer.iter().flat_map(|it| [it.get_program()].into_iter().chain(it.get_args()))))
}

pub fn run(bench: &Bench) -> anyhow::Result<()> {
    apt_install(PACKAGES)?;
    for (name, title) in PROGRAMS {
        let timed = |tracer| time(bench, name, tracer);
        let traced = |mode: &str| {
            let time = timed(Some(bench.traced(&["--heap", mode])?))?;
            bench.exact_report().map(|_| time)
        };
        let untraced: Variant = ("untraced", &|| timed(None));
        let others: [Variant; 4] = [
            untraced,
            ("exact", &|| traced("exact")),
            ("sampled", &|| traced("sampled")),
            ("heaptrack", &|| timed(Some(bench.heaptrack()?))),
        ];
        compare_over(3, title, 0, others)?;
        // The second shows how much of a difference is the machine's.
        let variants = [untraced, ("untraced again", untraced.1), ("off", &|| traced("off"))];
        let [plain, _, off] = compare_over(ROUNDS_WITH_HEAP_OFF, title, 0, variants)?;
        verdict("off at most 2% slower", off <= 1.02 * plain);
    }
    Ok(())
}

pub fn fast(bench: &Bench) -> anyhow::Result<()> {
    apt_install(PACKAGES)?;
    for (name, title) in PROGRAMS {
        let timed = |tracer| time(bench, name, tracer);
        let recorded = |mode: &str| {
            let time = timed(Some(bench.traced(&["--fast", "--heap", mode])?))?;
            bench.recorded_heap().map(|_| time)
        };
        let [plain, exact, sampled, heaptrack] = compare(
            title,
            0,
            [
                ("untraced", &|| timed(None)),
                ("--fast", &|| recorded("exact")),
                ("--fast, sampled", &|| recorded("sampled")),
                ("heaptrack", &|| timed(Some(bench.heaptrack()?))),
            ],
        )?;
        at_most(1.6, ("--fast", exact), ("untraced", plain));
        at_most(0.7, ("--fast", exact), ("heaptrack", heaptrack));
        at_most(1.15, ("sampled", sampled), ("untraced", plain));
    }
    Ok(())
}
