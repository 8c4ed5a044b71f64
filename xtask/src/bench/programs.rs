//! How much real programs are slowed in each mode, beside heaptrack.

use std::process::Command;

use super::{Bench, Variant, compare_over, figure, verdict};
use crate::{setup::apt_install, shell::workspace};

/// Enough that a median can tell 2% on a quiet machine.
const ROUNDS_WITH_HEAP_OFF: usize = 41;

pub fn run(bench: &Bench) -> anyhow::Result<()> {
    // redis-tools has the server too, and starts no service.
    apt_install(&["sqlite3", "g++", "redis-tools"])?;
    let titles = [
        ("sqlite", "ms for SQLite to fill, index and sort 200,000 rows"),
        ("compiler", "ms for g++ -O2 to compile a file"),
        ("redis", "ms for Redis to serve 300,000 pipelined requests"),
    ];
    for (name, title) in titles {
        let script = workspace().join("xtask/workloads/programs.py");
        // The script times the program, and puts these words before it.
        let timed = |tracer: Option<Command>| {
            let mut python = Command::new("/usr/bin/python3");
            python.arg(&script).arg(name).current_dir(bench.scratch.path());
            figure(
                python.args(tracer.iter().flat_map(|it| [it.get_program()].into_iter().chain(it.get_args()))),
            )
        };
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
