//! Private pools, and a pluggable allocator, in every format.

use std::fs;

use serde_json::{Value, json};

use super::{MIB, domain_json, file, process_json, squeezed, uuid, versions, viewers};
use crate::support::{Sandbox, Server, stdout, succeed, tool};

/// Reserved, free, the largest free block, unused in private pools, and outside, in MiB.
fn figures(process: &Value) -> [Option<u64>; 5] {
    let pool = domain_json(process, "torch", "cuda:0").unwrap();
    let names = ["reserved", "free", "largest_free", "private_pool", "outside"];
    names.map(|name| {
        pool[format!("{name}_bytes")].as_u64().inspect(|it| assert_eq!(it % MIB, 0)).map(|it| it / MIB)
    })
}

fn metrics(sandbox: &Sandbox) -> Option<String> {
    let log = fs::read_to_string(sandbox.path("log")).unwrap();
    let port = log.split_once("127.0.0.1:").unwrap().1.split(|it: char| !it.is_ascii_digit()).next().unwrap();
    let address = format!("http://127.0.0.1:{port}/metrics");
    Some(stdout(sandbox.command(tool("curl")?).args(["-sf", "--noproxy", "*", &address])))
}

#[test]
fn private_pools_are_shown_apart_and_a_pluggable_allocators_segments_count_once() {
    let sandbox = need!(Sandbox::new());
    let torch = &need!(versions())[0];
    let grpcurl = need!(tool("grpcurl/bin/grpcurl"));
    let [runtime, driver] = ["standin/libcudart.so.13", "standin/libcuda.so.1"].map(|it| torch.path(it));
    let library =
        sandbox.build("../cuda/sleeping.c", "libsleeping.so", &["-shared", "-fPIC", &runtime, &driver]);
    let mut traced = torch.traced(&sandbox, &["--heap=off", "--metrics=127.0.0.1:0"], "pools.py");
    traced
        .arg(library)
        .env("STANDIN_NVML", sandbox.path(""))
        .stderr(fs::File::create(sandbox.path("log")).unwrap());
    let mut job = Server::spawn(&mut traced);

    let first_step: u64 = job.order("").parse().unwrap();
    assert_eq!(figures(&process_json(&sandbox, &["snapshot"])), [330, 30, 30, 200, 0].map(Some));
    // The allocator's segment has memory under it, then none, and then other memory.
    for (pool, counted) in
        [([394, 30, 30, 200, 6], 400), ([394, 30, 30, 200, 6], 336), ([964, 0, 0, 180, 6], 970)]
    {
        job.order("");
        let process = process_json(&sandbox, &["snapshot"]);
        assert_eq!(figures(&process), pool.map(Some));
        let gpu = &process["gpus"][0];
        assert_eq!([&gpu["counted_bytes"], &gpu["context_and_unseen_bytes"]], [counted * MIB, 300 * MIB]);
    }

    let metrics = need!(metrics(&sandbox));
    for (name, label, value) in [
        ("private_pool_bytes", r#"device="cuda:0""#.to_owned(), 180),
        ("gpu_counted_bytes", r#"gpu="0""#.to_owned(), 970),
        ("gpu_driver_bytes", format!(r#"uuid="{}""#, uuid(0)), 1270),
        ("gpu_outside_bytes", r#"library="libsleeping.so""#.to_owned(), 6),
    ] {
        let line =
            metrics.lines().find(|it| it.starts_with(&format!("memtrace_{name}{{"))).unwrap_or_default();
        assert!(line.contains(&label) && line.ends_with(&format!(" {}", value * MIB)), "{name}: {metrics}");
    }
    let socket = format!("unix://{}", sandbox.path("socket").display());
    let reply =
        stdout(sandbox.command(grpcurl).args(["-plaintext", &socket, "memtrace.v1.Memtrace/GetSnapshot"]));
    for words in
        [format!(r#""privatePoolBytes": "{}""#, 180 * MIB), format!(r#""driverBytes": "{}""#, 1270 * MIB)]
    {
        assert!(reply.contains(&words), "{words}");
    }
    succeed(&mut sandbox.ctl(&["snapshot", "-o", "live.memtrace"]));
    drop(job);

    let text = squeezed(&stdout(&mut sandbox.ctl(&["report", "live.memtrace"])));
    for words in [
        "LARGEST FREE PRIVATE POOLS OUTSIDE",
        "cuda:0 784 MiB 784 MiB 964 MiB 0 B 0 B 180 MiB 6.00 MiB 0 B",
        "of 964 MiB reserved, and 180 MiB unused in private pools",
        "Another 180 MiB lay unused in private pools",
    ] {
        assert!(text.contains(words), "{words}: {text}");
    }
    // The request would have fitted in what is reserved and in no block, but that is no fragmentation.
    assert!(sandbox.report().findings.iter().all(|it| it.kind != "gpu_fragmentation"));

    let report: Value =
        serde_json::from_str(&stdout(&mut sandbox.ctl(&["report", "live.memtrace", "--format=json"])))
            .unwrap();
    let at = format!("--at={}ms", first_step / 1_000_000 - report["started_unix_ms"].as_u64().unwrap() + 2);
    let earlier = process_json(&sandbox, &["report", "live.memtrace", &at]);
    assert_eq!(figures(&earlier), [Some(330), Some(30), None, Some(200), None]);
    assert_eq!(earlier["gpus"][0]["driver_bytes"], json!(null));

    for output in [&["-o", "ours.pickle"][..], &["-o", "ours.html"], &["-o", "ours.trace", "--format=chrome"]]
    {
        succeed(sandbox.ctl(&["report", "live.memtrace"]).args(output));
    }
    let pools = |name: &str| {
        let script = "import pickle, sys; all = pickle.load(open(sys.argv[1], 'rb'))['segments']; \
                      print(sorted((it['segment_pool_id'], it['total_size'], it['allocated_size']) for it in all))";
        stdout(sandbox.command(torch.path("bin/python")).args(["-c", script, name]))
    };
    assert_eq!(pools("ours.pickle"), pools("theirs.pickle"));

    let mut scene = need!(viewers::node(&sandbox));
    succeed(scene.args([&file("../page/scenes.js"), "privatePools", "ours.html"]));
    let counter = |name: &str| {
        format!(
            "select value / {MIB} from counter c join process_counter_track t on c.track_id = t.id \
                 where t.name = 'torch cuda:0 {name}' order by ts"
        )
    };
    let queries = [
        counter("unused in private pools bytes"),
        counter("bytes") + " desc limit 1",
        format!(
            "select extract_arg(arg_set_id, 'args.Bytes') / {MIB} from slice \
                 where name = '[OutOfMemory]' or extract_arg(arg_set_id, 'args.Private Pool') = '(0, 1)' order by ts"
        ),
    ];
    let answers = need!(viewers::ask_perfetto(&sandbox, "ours.trace", &queries));
    assert_eq!(answers, json!([[200, 0, 200, 264, 200, 180], [784], [200, -200, 20, 150]]));
}
