//! gRPC and pprof over TCP, and who is let in.

use std::fs;

use super::{address, busy, logging, report};
use crate::support::{Sandbox, refused, stdout, succeed, tool};

const TOKEN: &str = "0123456789abcdef";

/// Makes NAME.pem and NAME.key: an authority or, with an `issuer`, a certificate for this host.
fn certify(sandbox: &Sandbox, name: &str, issuer: Option<&str>) -> Option<()> {
    let mut words = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} -keyout {name}.key -out {name}.pem"
    );
    if let Some(issuer) = issuer {
        words += &format!(" -CA {issuer}.pem -CAkey {issuer}.key");
        words += " -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1";
    }
    succeed(sandbox.command(tool("openssl")?).args(words.split(' ')));
    Some(())
}

#[test]
fn a_certificate_or_the_token_admits_a_client_and_nothing_else_does() {
    let sandbox = need!(Sandbox::new());
    let curl = need!(tool("curl"));
    let go = need!(tool("go/bin/go"));
    for (name, issuer) in [
        ("ca", None),
        ("rogue", None),
        ("server", Some("ca")),
        ("client", Some("ca")),
        ("forged", Some("rogue")),
    ] {
        need!(certify(&sandbox, name, issuer));
    }
    fs::write(sandbox.path("token"), format!("{TOKEN}\n")).unwrap();
    fs::write(sandbox.path("guess"), TOKEN.to_uppercase()).unwrap();
    let config = "listen = '127.0.0.1:0'\nmetrics = '127.0.0.1:0'\ntls-cert = 'server.pem'\n\
                  tls-key = 'server.key'\ntls-client-ca = 'ca.pem'\ntoken-file = 'token'\n";
    fs::write(sandbox.path("config.toml"), config).unwrap();
    let mut server = busy(&sandbox);
    let _daemon = logging(&sandbox, &["--config=config.toml", "--follow-pid", &server.pid]);
    let secure = address(&sandbox, "log", "gRPC");
    let plain = address(&sandbox, "log", "metrics");
    server.order("l");

    let ctl = |options: &str| {
        let mut ctl = sandbox.ctl(&["snapshot", "--connect", &secure]);
        ctl.args(options.split(' '));
        ctl
    };
    for options in
        ["--tls-ca=ca.pem --token-file=token", "--tls-ca=ca.pem --tls-cert=client.pem --tls-key=client.key"]
    {
        assert_eq!(report(&mut ctl(options)).by("leak").live_count, 64);
    }
    for (options, why) in [
        ("--tls-ca=ca.pem", "needs a client certificate (--tls-cert) or a bearer token"),
        ("--tls-ca=ca.pem --token-file=guess", "the token is wrong"),
        ("--tls-ca=ca.pem --tls-cert=forged.pem --tls-key=forged.key", "has signed your --tls-cert"),
        ("--tls-ca=rogue.pem --token-file=token", "neither in --tls-ca nor signed by one that is"),
        ("--insecure --token-file=token", "both ends use TLS"),
    ] {
        refused(&mut ctl(options), 1, &[why]);
    }
    refused(&mut sandbox.ctl(&["status", "--insecure", "--connect", &plain]), 1, &["gRPC is on --listen"]);

    let get = |url: String, token: &str| {
        let mut curl = sandbox.command(&curl);
        curl.args(["-s", "--noproxy", "*", "--cacert", "ca.pem", "-o", "body", "-w", "%{http_code}", &url]);
        stdout(curl.args((!token.is_empty()).then_some(["--oauth2-bearer", token]).into_iter().flatten()))
    };
    let heap = format!("https://{secure}/debug/pprof/heap");
    assert_eq!(get(heap.clone(), ""), "401");
    assert_eq!(get(format!("http://{plain}/debug/pprof/heap"), ""), "403");
    assert_eq!(get(format!("https://{secure}/debug/pprof/goroutine"), TOKEN), "404");
    assert_eq!(get(format!("https://{secure}/debug/pprof/cuda"), TOKEN), "200");
    assert_eq!(get(heap.clone(), TOKEN), "200");
    let with_certificate = "-sf --noproxy * --cacert ca.pem --cert client.pem --key client.key -o heap.pb.gz";
    succeed(sandbox.command(&curl).args(with_certificate.split(' ')).arg(heap));
    let mut pprof = sandbox.command(go);
    let top = stdout(pprof.env("CGO_ENABLED", "0").args(["tool", "pprof", "-top", "-unit=B", "heap.pb.gz"]));
    assert!(top.lines().any(|line| line.trim().starts_with("67108864B") && line.ends_with("leak")), "{top}");
}

#[test]
fn a_port_without_tls_and_credentials_takes_insecure() {
    let sandbox = need!(Sandbox::new());
    fs::write(sandbox.path("token"), TOKEN).unwrap();
    for options in [&[][..], &["--token-file=token"]] {
        refused(
            sandbox.memtraced().arg("--listen=127.0.0.1:0").args(options),
            2,
            &["--tls-cert", "--insecure"],
        );
    }
    let _daemon = logging(&sandbox, &["--listen=127.0.0.1:0", "--insecure", "--token-file=token"]);
    let mut status = sandbox.ctl(&["status", "--insecure", "--connect", &address(&sandbox, "log", "gRPC")]);
    refused(&mut status, 1, &["needs a bearer token"]);
    assert!(stdout(status.arg("--token-file=token")).contains("following"));
}

/// Runs the shell commands under a heading of the manual.
fn follow_recipe(sandbox: &Sandbox, heading: &str) {
    let manual = include_str!("../../../docs/access.md");
    let recipe = manual.split(heading).nth(1).unwrap().split("```").nth(1).unwrap();
    succeed(sandbox.command("sh").args(["-ec", &recipe["sh".len()..].replace("host-1", "localhost")]));
}

#[test]
fn a_self_signed_certificate_is_trusted_by_those_who_were_given_it() {
    let sandbox = need!(Sandbox::new());
    need!(certify(&sandbox, "stranger", None));
    need!(certify(&sandbox, "laptop", None));
    follow_recipe(&sandbox, "### One host");
    let options = "--listen=127.0.0.1:0 --tls-cert=server.pem --tls-key=server.key --token-file=token --tls-client-ca=laptop.pem";
    let _daemon = logging(&sandbox, &Vec::from_iter(options.split(' ')));
    let status = |options: &str| {
        let mut ctl = sandbox.ctl(&["status", "--connect", &address(&sandbox, "log", "gRPC")]);
        ctl.args(options.split(' '));
        ctl
    };
    succeed(&mut status("--tls-ca=server.pem --token-file=token"));
    succeed(&mut status("--tls-ca=server.pem --tls-cert=laptop.pem --tls-key=laptop.key"));
    refused(
        &mut status("--tls-ca=stranger.pem --token-file=token"),
        1,
        &["self-signed, and is not in --tls-ca"],
    );
    let mut stranger = status("--tls-ca=server.pem --tls-cert=stranger.pem --tls-key=stranger.key");
    refused(&mut stranger, 1, &["has signed your --tls-cert"]);
}

#[test]
fn an_authority_of_the_manual_works_and_each_failure_is_said_in_words() {
    let sandbox = need!(Sandbox::new());
    let openssl = need!(tool("openssl"));
    follow_recipe(&sandbox, "### A fleet");
    let expire = "x509 -in ca.pem -key ca.key -days -1 -out expired.pem";
    succeed(sandbox.command(openssl).args(expire.split(' ')));
    let status = |target: &str, trusted: &str| {
        let client = ["--tls-cert=client.pem", "--tls-key=client.key"];
        let mut ctl = sandbox.ctl(&["status", "--connect", target, "--tls-ca", trusted]);
        ctl.args(client);
        ctl
    };
    let serve = |[certificate, key]: [&str; 2]| {
        let ports = ["--listen=127.0.0.1:0", "--metrics=127.0.0.1:0", "--tls-client-ca=ca.pem"];
        let daemon =
            logging(&sandbox, &[&ports[..], &["--tls-cert", certificate, "--tls-key", key]].concat());
        (daemon, address(&sandbox, "log", "gRPC"))
    };

    let (daemon, target) = serve(["server.pem", "server.key"]);
    succeed(&mut status(&target.replace("127.0.0.1", "localhost"), "ca.pem"));
    refused(&mut status(&target, "ca.pem"), 1, &["doesn't name 127.0.0.1"]);
    refused(&mut status(&address(&sandbox, "log", "metrics"), "ca.pem"), 1, &["doesn't speak TLS"]);
    drop(daemon);
    let (_daemon, target) = serve(["expired.pem", "ca.key"]);
    refused(&mut status(&target, "expired.pem"), 1, &["has expired"]);
}
