//! A cluster's node, with the real runtimes. These are too slow for the core set, and leave their guest in use.

use std::{env, fs, path::Path, process::Command, thread, time::Duration};

use serde_json::{Value, json};

use super::{
    Background,
    chart::{chart, kubernetes},
    package::package,
    report,
};
use crate::{
    guest::in_cgroup,
    support::{DEBIAN_ARCH, Daemon, Sandbox, Server, stdout, succeed, tool, wait_until},
};

/// containerd and a standalone kubelet. It has no network but loopback, so its pods share the node's.
struct Node<'a> {
    sandbox: &'a Sandbox,
    running: Vec<Background>,
}

/// Asks seldom, since each question takes the guest's CPU for a while.
fn wait_slowly(what: &str, mut holds: impl FnMut() -> bool) {
    wait_until(what, || {
        thread::sleep(Duration::from_secs(3));
        holds()
    });
}

impl<'a> Node<'a> {
    fn start(sandbox: &'a Sandbox) -> Option<Self> {
        for folder in ["/var/lib", "/var/log"] {
            succeed(sandbox.command("mount").args(["-t", "tmpfs", "node", folder]));
        }
        let containerd = tool("containerd/usr/bin/containerd")?;
        let runc = tool("containerd/usr/sbin/runc")?;
        let path = env::join_paths([containerd.parent()?, runc.parent()?, Path::new("/usr/bin")]).unwrap();
        let config = "version = 2
            [plugins.'io.containerd.grpc.v1.cri']
            sandbox_image = 'localhost/memtrace:pause'
            cni.conf_dir = '/var/lib/cni'";
        fs::write(sandbox.path("containerd.toml"), config).unwrap();
        let mut runtime = sandbox.command(&containerd);
        runtime.env("PATH", path).arg("--config=containerd.toml");
        let mut node =
            Self { sandbox, running: vec![Background::start(sandbox, "containerd", &mut runtime)] };
        wait_slowly("containerd answers", || node.ctr(&["version"]).output().unwrap().status.success());
        node.import_images()?;

        fs::create_dir(sandbox.path("pods")).unwrap();
        let config = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "staticPodPath": sandbox.path("pods"),
            "enableServer": false,
            "authentication": {"webhook": {"enabled": false}},
            "authorization": {"mode": "AlwaysAllow"},
            "makeIPTablesUtilChains": false,
            "localStorageCapacityIsolation": false,
            "resolvConf": "",
        });
        fs::write(sandbox.path("kubelet.json"), config.to_string()).unwrap();
        let mut kubelet = kubernetes(sandbox, "kubelet")?;
        kubelet.env("PATH", "/usr/bin").args(["--config=kubelet.json", "--hostname-override=node"]);
        node.running.push(Background::start(sandbox, "kubelet", &mut kubelet));
        Some(node)
    }

    fn ctr(&self, arguments: &[&str]) -> Command {
        let mut ctr = self.sandbox.command(tool("containerd/usr/bin/ctr").unwrap());
        ctr.arg("--namespace=k8s.io").args(arguments);
        ctr
    }

    /// Ours, and two that add greedy.c to it. That program is in no folder of the node's.
    fn import_images(&self) -> Option<()> {
        let sandbox = self.sandbox;
        fs::create_dir(sandbox.path("layout")).unwrap();
        let archive = package(".oci.tar")?;
        let import = |archive: &str| {
            succeed(&mut self.ctr(&["images", "import", "--base-name=localhost/memtrace", archive]))
        };
        import(archive.to_str().unwrap());
        succeed(sandbox.command("tar").args(["-C", "layout", "-xf"]).arg(archive));
        // umoci can only add to an image for one processor.
        let read =
            |path: &str| -> Value { serde_json::from_slice(&fs::read(sandbox.path(path)).unwrap()).unwrap() };
        let mut top = read("layout/index.json");
        let images = read(&format!(
            "layout/blobs/{}",
            top["manifests"][0]["digest"].as_str().unwrap().replace(':', "/")
        ));
        let is_ours = |image: &&Value| image["platform"]["architecture"] == DEBIAN_ARCH;
        top["manifests"][0] = images["manifests"].as_array().unwrap().iter().find(is_ours).unwrap().clone();
        top["manifests"][0]["annotations"] = json!({"org.opencontainers.image.ref.name": "job"});
        fs::write(sandbox.path("layout/index.json"), top.to_string()).unwrap();
        let program = sandbox.program("greedy");
        let umoci = |arguments: &[&str]| succeed(sandbox.command("umoci").args(arguments));
        umoci(&["insert", "--image=layout:job", &program, "/app/greedy"]);
        umoci(&["config", "--image=layout:job", "--config.entrypoint=/app/greedy"]);
        umoci(&["config", "--image=layout:job", "--tag=pause", "--config.cmd=wait"]);
        fs::remove_file(program).unwrap();
        succeed(sandbox.command("tar").args(["-C", "layout", "-cf", "images.tar", "."]));
        import("images.tar");
        Some(())
    }

    /// The kubelet adds the node's name to `name`.
    fn run(&self, namespace: &str, name: &str, mut spec: Value) {
        spec["hostNetwork"] = true.into();
        let metadata = json!({"namespace": namespace, "name": name});
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec});
        fs::write(self.sandbox.path("pod.json"), pod.to_string()).unwrap();
        fs::rename(self.sandbox.path("pod.json"), self.sandbox.path(&format!("pods/{name}.json"))).unwrap();
    }

    /// memtracectl in the daemon's container, as `kubectl exec` runs it.
    fn exec(&self, arguments: &[&str]) -> Command {
        let filter = r#"labels."io.kubernetes.container.name"==memtraced"#;
        let id = stdout(&mut self.ctr(&["containers", "list", "--quiet", filter]));
        let mut exec = self.ctr(&["tasks", "exec", "--exec-id=test", id.trim(), "memtracectl"]);
        exec.args(arguments);
        exec
    }
}

impl Drop for Node<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            let logs = "{ grep -hv level=info containerd.log | tail; grep ^[EF] kubelet.log | tail -n 30; tail /var/log/containers/*; } | cut -c -700 >&2";
            let _ = self.sandbox.command("sh").args(["-c", logs]).status();
        }
    }
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn the_daemonsets_pod_says_why_another_was_oomkilled() {
    let sandbox = need!(Sandbox::in_guest());
    let mut node = need!(Node::start(&sandbox));
    let rendered = stdout(need!(kubernetes(&sandbox, "helm")).args(["template", "memtrace"]).arg(chart()));
    fs::write(sandbox.path("daemonset.yaml"), rendered).unwrap();
    let as_json = ["label", "--local", "--filename=daemonset.yaml", "--output=json", "as=json"];
    let set: Value =
        serde_json::from_str(&stdout(need!(kubernetes(&sandbox, "kubectl")).args(as_json))).unwrap();
    node.run("memtrace", "memtrace", set["spec"]["template"]["spec"].clone());
    let health = ["--silent", "--fail", "--noproxy", "*", "http://127.0.0.1:9763/healthz"];
    wait_slowly("the daemon is healthy", || {
        assert!(node.running.iter_mut().all(|it| it.0.try_wait().unwrap().is_none()), "a server has ended");
        sandbox.command("curl").args(health).output().unwrap().status.success()
    });

    let limits = json!({"limits": {"memory": "96Mi"}});
    let container = json!({"name": "api", "image": "localhost/memtrace:job", "resources": limits});
    node.run("shop", "web", json!({"restartPolicy": "Never", "containers": [container]}));
    wait_slowly("an incident is saved", || {
        stdout(&mut node.exec(&["saved"])).contains("api in pod shop/web-node")
    });

    let question = ["snapshot", "--saved=latest", "--pod=shop/web-node"];
    let answer = stdout(&mut node.exec(&question));
    assert!(answer.contains("hoard (greedy.c:5)"), "{answer}");
    let saved = report(&mut node.exec(&question));
    let first = &saved.findings[0];
    assert_eq!((&*first.kind, first.own_function()), ("out_of_memory", Some("hoard")));
    let victim = saved.processes.iter().find(|it| it.oom_killed).unwrap();
    let held = victim.domain("resident", None).under("hoard").live_bytes;
    assert!(held.abs_diff(96 << 20) < 16 << 20, "{held}");
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn two_ranks_in_one_apptainer_image_have_their_job_and_their_own_books() {
    let sandbox = need!(Sandbox::in_guest());
    let apptainer = need!(tool("apptainer/bin/apptainer"));
    let mksquashfs = need!(tool("apptainer/bin/mksquashfs"));
    let program = sandbox.program("busy");
    let fill = r#"mkdir -p root/etc root/dev root/proc root/sys root/tmp && mv "$0" root/busy &&
        cp -L --parents /bin/sh $(ldd root/busy | grep -o '/[^ ]*') root"#;
    succeed(sandbox.command("sh").args(["-c", fill, &program]));
    succeed(sandbox.command(mksquashfs).args(["root", "job.squashfs"]));
    // Each rank mounts the image for itself.
    let script =
        format!("#!/bin/sh\nexec {} --quiet exec --contain job.squashfs /busy\n", apptainer.display());
    fs::write(sandbox.path("rank.sh"), script).unwrap();
    succeed(sandbox.command("install").args(["rank.sh", "rank"]));

    let job = "system.slice/slurmstepd.scope/job_4217";
    let daemon = Daemon::start(&sandbox, &["--heap=exact", "--follow-cgroup", &format!("/{job}")]);
    let mut ranks = [0, 1]
        .map(|it| Server::spawn(&mut in_cgroup(&sandbox, &format!("{job}/step_0/task_{it}"), "./rank")));
    for rank in &mut ranks {
        wait_until("the rank has probes", || rank.order("") == "trapped");
    }
    assert_eq!([ranks[0].order("l"), ranks[1].order("ooo")], ["trapped", "trapped"]);

    let report = daemon.snapshot();
    let running = report.processes.iter().filter(|it| it.state == "running" && it.command[0] == "/busy");
    let mut found = Vec::from_iter(running.map(|it| (it.job.as_deref(), it.by("leak").live_count)));
    found.sort();
    assert_eq!(found, [(Some("4217"), 3), (Some("4217"), 64)]);
}
