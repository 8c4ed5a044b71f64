//! The Helm chart, against a real API server that has no nodes.

use std::{fs, net::TcpListener, path::PathBuf, process::Command};

use serde_json::{Value, json};

use super::Background;
use crate::support::{Sandbox, repository, stdout, succeed, text, tool, wait_until};

pub fn chart() -> PathBuf {
    repository().join("packaging/helm/memtrace")
}

/// One of Kubernetes' programs. It knows no cluster but the test's own.
pub fn kubernetes(sandbox: &Sandbox, name: &str) -> Option<Command> {
    let mut command = sandbox.command(tool(&format!("kubernetes/bin/{name}"))?);
    command.env_clear().env("HOME", sandbox.path("")).env("KUBECONFIG", sandbox.path("kubeconfig"));
    Some(command)
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// Starts etcd and an API server on loopback, and writes the file `kubeconfig` for them.
fn control_plane(sandbox: &Sandbox) -> Option<[Background; 2]> {
    let [clients, peers, port] = [(); 3].map(|()| free_port());
    let store = format!("http://127.0.0.1:{clients}");
    let mut etcd = kubernetes(sandbox, "etcd")?;
    etcd.args(["--listen-client-urls", &store, "--advertise-client-urls", &store]);
    etcd.arg(format!("--listen-peer-urls=http://127.0.0.1:{peers}"));
    succeed(sandbox.command("openssl").args([
        "ecparam",
        "-genkey",
        "-name",
        "prime256v1",
        "-out",
        "accounts.key",
    ]));
    fs::write(sandbox.path("tokens"), "secret,admin,1,system:masters\n").unwrap();
    let mut server = kubernetes(sandbox, "kube-apiserver")?;
    server.args([format!("--etcd-servers={store}"), format!("--secure-port={port}")]).args([
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--cert-dir=certificates",
        "--token-auth-file=tokens",
        "--allow-privileged",
        "--service-account-issuer=https://127.0.0.1",
        "--service-account-key-file=accounts.key",
        "--service-account-signing-key-file=accounts.key",
    ]);
    let config = json!({
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": {"server": format!("https://127.0.0.1:{port}"), "insecure-skip-tls-verify": true}}],
        "users": [{"name": "test", "user": {"token": "secret"}}],
    });
    fs::write(sandbox.path("kubeconfig"), config.to_string()).unwrap();
    let running =
        [Background::start(sandbox, "etcd", &mut etcd), Background::start(sandbox, "server", &mut server)];
    let mut ask = kubernetes(sandbox, "kubectl")?;
    ask.args(["get", "--raw=/readyz"]);
    wait_until("the API server is ready", || {
        std::thread::sleep(std::time::Duration::from_millis(300));
        ask.output().unwrap().status.success()
    });
    Some(running)
}

#[test]
fn an_api_server_takes_the_chart_and_the_daemon_its_options() {
    let sandbox = Sandbox::without_root();
    let _cluster = need!(control_plane(&sandbox));
    let helm = || kubernetes(&sandbox, "helm").unwrap();
    let kubectl = || kubernetes(&sandbox, "kubectl").unwrap();
    succeed(helm().args(["lint", "--strict"]).arg(chart()));
    let settings = ["--namespace=memtrace", "--set=extraArgs={--snapshot-at-rss=16GiB}"];
    succeed(helm().args(["install", "memtrace", "--create-namespace"]).args(settings).arg(chart()));
    let installed =
        stdout(kubectl().args(["get", "--namespace=memtrace", "daemonset/memtrace", "--output=json"]));
    let installed: Value = serde_json::from_str(&installed).unwrap();
    let options = installed["spec"]["template"]["spec"]["containers"][0]["args"].as_array().unwrap().iter();
    // Its folder would be the node's.
    let options = options.map(|it| it.as_str().unwrap().replace("/var/lib/memtrace", "state"));
    let options = Vec::from_iter(options);
    assert!(options.contains(&"--snapshot-at-rss=16GiB".into()), "{options:?}");
    fs::write(sandbox.path("empty.toml"), "").unwrap();
    succeed(sandbox.memtraced().args(["--config=empty.toml", "--check-config"]).args(options));

    // Only this finds a field that is misspelled.
    fs::write(
        sandbox.path("all.yaml"),
        stdout(helm().args(["template", "memtrace"]).args(settings).arg(chart())),
    )
    .unwrap();
    succeed(kubectl().args(["replace", "--validate=strict", "--dry-run=server", "--filename=all.yaml"]));

    let mut monitored = helm();
    monitored.args(["upgrade", "memtrace", "--set=podMonitor.enabled=true,podMonitor.labels.release=a"]);
    let refusal = text(&monitored.args(settings).arg(chart()).output().unwrap().stderr);
    assert!(refusal.contains(r#"no matches for kind "PodMonitor""#), "{refusal}");
    // It stands in for the Prometheus Operator's definition, and takes any fields.
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let definition = json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "podmonitors.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": "PodMonitor", "plural": "podmonitors"},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
        },
    });
    fs::write(sandbox.path("definition.json"), definition.to_string()).unwrap();
    succeed(kubectl().args(["create", "--filename=definition.json"]));
    wait_until("the server knows PodMonitors", || monitored.output().unwrap().status.success());
    let port = "--output=jsonpath={.items[0].spec.podMetricsEndpoints[0].port}";
    assert_eq!(
        stdout(kubectl().args(["get", "--namespace=memtrace", "podmonitors", "--selector=release=a", port])),
        "metrics"
    );
}
