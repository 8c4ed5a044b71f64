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
        ("--tls-ca=rogue.pem --token-file=token", "TLS failed"),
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
