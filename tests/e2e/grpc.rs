//! Real gRPC clients, with their default limits.

use prost::Message;
use serde_json::Value;

use crate::support::{Daemon, Sandbox, Server, repository, stdout, succeed, text, tool};

#[test]
fn a_generated_python_client_reads_a_snapshot_larger_than_its_message_limit() {
    let sandbox = need!(Sandbox::new());
    let python = need!(tool("python-tools/bin/python"));
    let mut protoc = sandbox.command(&python);
    protoc
        .args(["-m", "grpc_tools.protoc", "--python_out=.", "--grpc_python_out=.", "-I"])
        .arg(repository().join("proto"));
    succeed(protoc.args(["memtrace/v1/memtrace.proto", "memtrace/v1/snapshot.proto"]));

    let mut server = Server::start(&sandbox);
    let _daemon = Daemon::start(&sandbox, &["--follow-pid", &server.pid]);
    server.order("w");
    server.order("a");
    succeed(&mut sandbox.ctl(&["snapshot", "-o", "out.memtrace"]));
    // The client gets flat stacks, and the file has them as a tree.
    assert!(memtrace_proto::file::read(&sandbox.path("out.memtrace")).unwrap().encoded_len() > 5 << 20);
    assert!(sandbox.path("out.memtrace").metadata().unwrap().len() < 1 << 20);

    let mut client = sandbox.command(&python);
    client
        .arg(repository().join("examples/client.py"))
        .arg(sandbox.path("socket"))
        .env("PYTHONPATH", sandbox.path(""));
    let printed = stdout(&mut client);
    let pid = &server.pid;
    assert!(printed.starts_with(&format!("{pid} 4000 ['in_main', 'main', ")), "{printed}");
    assert!(printed.contains(&format!("\n{pid} 3000 ['in_thread', ")), "{printed}");
}

#[test]
fn grpcurl_finds_and_calls_every_method_through_reflection() {
    let sandbox = need!(Sandbox::new());
    let grpcurl = need!(tool("grpcurl/bin/grpcurl"));
    let mut server = Server::start(&sandbox);
    let _daemon = Daemon::start(&sandbox, &[]);
    let command = |request: &str, words: &[&str]| {
        let mut command = sandbox.command(&grpcurl);
        command
            .args(["-plaintext", "-d", request, &format!("unix://{}", sandbox.path("socket").display())])
            .args(words);
        command
    };
    let call = |method: &str, request: &str| -> Value {
        serde_json::from_str(&stdout(&mut command(request, &[&format!("memtrace.v1.Memtrace/{method}")])))
            .unwrap()
    };
    assert!(
        stdout(&mut command("", &["describe", "memtrace.v1.Memtrace"]))
            .contains("Returns the daemon's own state")
    );
    for request in ["{}", r#"{"service": "memtrace.v1.Memtrace"}"#] {
        assert!(stdout(&mut command(request, &["grpc.health.v1.Health/Check"])).contains("\"SERVING\""));
    }

    let pid = format!(r#"{{"pid": {}}}"#, server.pid);
    assert_eq!(call("Follow", &pid)["processes"], 3);
    server.order("a");
    let snapshot = call("GetSnapshot", &format!(r#"{{"pids": [{}]}}"#, server.pid));
    assert_eq!(snapshot["processes"].as_array().unwrap().len(), 1);
    assert!(
        snapshot["usages"].as_array().unwrap().iter().any(|usage| usage["counters"]["liveBytes"] == "4000")
    );
    assert!(
        call("GetFindings", r#"{"own": ["in_main"]}"#)["allClear"]
            .as_str()
            .unwrap()
            .starts_with("Nothing stands")
    );
    for request in [r#"{"own": ["("]}"#, r#"{"own": ["no_such_function"]}"#, r#"{"saved": "a", "pids": [1]}"#]
    {
        let refusal = text(&command(request, &["memtrace.v1.Memtrace/GetFindings"]).output().unwrap().stderr);
        assert!(refusal.contains("InvalidArgument"), "{request}: {refusal}");
    }
    let earlier = call(
        "GetSnapshot",
        &format!(r#"{{"window": {{"to_ns": {}}}}}"#, snapshot["processes"][0]["startedNs"]),
    );
    assert!(earlier["info"]["window"].is_object() && !earlier.to_string().contains(r#""liveBytes":"4000""#));
    for (method, fields) in
        [("GetSnapshot", ""), ("GetFindings", ""), ("CheckLimits", ""), ("Export", r#""format": "json","#)]
    {
        let late = command(
            &format!(r#"{{{fields} "window": {{"from_ns": "1000000000000000"}}}}"#),
            &[&format!("memtrace.v1.Memtrace/{method}")],
        )
        .output();
        assert!(text(&late.unwrap().stderr).contains("OutOfRange"));
    }
    let outcome = |limit| {
        call("CheckLimits", &format!(r#"{{"match": "in_main", "limits": {{"max_live_bytes": {limit}}}}}"#))["outcome"].clone()
    };
    assert_eq!([3999, 4000].map(outcome), ["OUTCOME_FAILED", "OUTCOME_UNKNOWN"]);
    let without = call("CheckLimits", r#"{"exclude": ".", "limits": {"max_live_bytes": 1}}"#);
    assert_ne!(without["outcome"], "OUTCOME_FAILED");
    let exported = |group_by| {
        call("Export", &format!(r#"{{"format": "folded", "group_by": "{group_by}"}}"#)).to_string()
    };
    assert!(exported("own").len() < exported("").len());
    assert_eq!(call("ListProcesses", "{}")["processes"].as_array().unwrap().len(), 3);
    assert_eq!(call("GetStatus", "{}")["runningProcesses"], "3");
    assert_eq!(call("Diagnose", "{}")["checks"][1]["result"], "RESULT_OK");
    assert_eq!(call("Unfollow", &pid)["processes"], 3);
    assert!(
        text(&command(&pid, &["memtrace.v1.Memtrace/Unfollow"]).output().unwrap().stderr)
            .contains("NotFound")
    );
}
