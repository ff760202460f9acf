//! Proxies, and the certificates that kubeconfigs and flags trust.

use std::fs;

use anyhow::ensure;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use tokio::process::Command;
use windrose_certs::JoinToken;
use windrose_controller::{config_of, connect_with};

use crate::support::{BINARY, ForwardProxy, eventually, sandbox};

/// A name that is not exempt from proxies, but that resolves to loopback with no DNS.
const HOST: &str = "127.1";

/// Runs the command with only these variables. Returns whether it succeeded, and all that it printed.
pub(crate) async fn windrose(args: &str, env: &[(&str, &str)]) -> (bool, String) {
    let mut command = Command::new(BINARY);
    command.args(args.split(' ')).env_clear().envs(env.iter().copied()).kill_on_drop(true);
    let output = command.output().await.unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn kubeconfig(cluster: &Value, token: &str) -> Value {
    json!({
        "current-context": "a",
        "clusters": [{"name": "a", "cluster": cluster}],
        "users": [{"name": "a", "user": {"token": token}}],
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
    })
}

/// Has the command line reach the hub's API server, with a kubeconfig that trusts the server's own certificate and
/// `also_trusted`, and gives the server with no scheme. Returns its error, if any.
async fn reach_hub(proxy_url: &str, also_trusted: &str, env: &[(&str, &str)]) -> Option<String> {
    let sandbox = sandbox().await;
    let own = fs::read_to_string(sandbox.process_group().scratch().join("hub-apiserver.crt")).unwrap();
    let cluster = json!({
        "server": format!("{HOST}:{}", sandbox.hub().address().port()),
        "tls-server-name": "localhost",
        "certificate-authority-data": BASE64_STANDARD.encode(own + also_trusted),
        "proxy-url": proxy_url,
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, kubeconfig(&cluster, sandbox.hub().admin().token()).to_string()).unwrap();
    let args = format!("uninstall agent --dry-run --kubeconfig {}", file.path().display());
    let (succeeded, printed) = windrose(&args, env).await;
    assert!(!printed.contains("p%40ss") && !printed.contains("p@ss"), "{printed}");
    (!succeeded).then_some(printed)
}

#[tokio::test]
async fn an_api_server_is_reached_through_each_kind_of_proxy() {
    let hub = sandbox().await.hub().address();
    assert_eq!(reach_hub("", "", &[]).await, None);
    let error = reach_hub("", "", &[("HTTPS_PROXY", "http://a b")]).await.unwrap();
    assert!(error.starts_with("error: HTTPS_PROXY: "), "{error}");
    for (scheme, refusal, bad_password) in [
        ("http", "403 Forbidden", "407 Proxy Authentication Required"),
        ("https", "403 Forbidden", "407 Proxy Authentication Required"),
        ("socks5", "not allowed", "credentials"),
    ] {
        let proxy = ForwardProxy::start(scheme).await;
        let ForwardProxy { url, certificate, .. } = &proxy;
        let fails_with = async |proxy_url: &str, trusted: &str, env: &[(&str, &str)], cause: &str| {
            let error = reach_hub(proxy_url, trusted, env).await.unwrap();
            let named = format!("the proxy {scheme}://{}", proxy.address);
            assert!(error.contains(&named) && error.contains(cause), "{error}");
        };
        fails_with(url, certificate, &[("NO_PROXY", "*")], refusal).await;
        fails_with("", certificate, &[("https_proxy", url), ("NO_PROXY", "other,,")], refusal).await;
        assert_eq!(reach_hub("", "", &[("HTTPS_PROXY", url), ("no_proxy", HOST)]).await, None);

        proxy.route(&format!("{HOST}:{}", hub.port()), hub);
        assert_eq!(reach_hub(url, certificate, &[]).await, None);
        assert_eq!(reach_hub("", certificate, &[("HTTPS_PROXY", &format!("{url} "))]).await, None);
        fails_with(&url.replace("me:", "you:"), certificate, &[], bad_password).await;
        if scheme == "https" {
            fails_with(url, "", &[], "invalid peer certificate: UnknownIssuer").await;
        }
    }
}

#[tokio::test]
async fn a_clients_error_says_that_the_certificate_is_the_cause() {
    let sandbox = sandbox().await;
    let server = format!("https://{}", sandbox.hub().address());
    let cluster = json!({"server": server, "certificate-authority": sandbox.ca_file()});
    let config = config_of(serde_json::from_value(kubeconfig(&cluster, "")).unwrap()).await.unwrap();
    let error = connect_with(config, None).unwrap().apiserver_version().await.unwrap_err().to_string();
    assert!(error.contains("invalid peer certificate: UnknownIssuer"), "{error}");
}

#[tokio::test]
async fn a_server_that_speaks_no_tls_is_called_that() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let cluster = json!({"server": format!("https://{}", listener.local_addr().unwrap()), "insecure-skip-tls-verify": true});
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, kubeconfig(&cluster, "t").to_string()).unwrap();
    let server = async {
        let mut client = listener.accept().await.unwrap().0;
        client.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").await.unwrap();
        client
    };
    let args = format!("uninstall agent --dry-run --kubeconfig {}", file.path().display());
    let ((_, printed), _client) = tokio::join!(windrose(&args, &[]), server);
    assert!(printed.contains("the answer is not TLS"), "{printed}");
}

#[tokio::test]
async fn spans_are_exported_through_the_proxy() {
    let sandbox = sandbox().await;
    let group = sandbox.process_group();
    for protocol in ["grpc", "http/protobuf"] {
        let collector = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let proxy = ForwardProxy::start("http").await;
        // Nothing listens at this port, so only the proxy leads to the collector.
        let endpoint = format!("localhost.:{}", group.reserve_address().unwrap().port());
        proxy.route(&endpoint, collector.local_addr().unwrap());
        let address = group.reserve_address().unwrap().to_string();
        let name = format!("proxied-{}", &protocol[..4]);
        let gateway = group.windrose(&name, BINARY, ["serve", "gateway", "--listen", &address]).unwrap();
        let certificate = group.issue_certificate(&name).unwrap();
        let _gateway = (gateway.flag("--tls-cert-file", &certificate.cert_file))
            .flag("--tls-private-key-file", &certificate.key_file)
            .flag("--backend", format!("status=http://{}", group.reserve_address().unwrap()))
            .env("OTEL_EXPORTER_OTLP_ENDPOINT", &endpoint)
            .env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
            .env("OTEL_EXPORTER_OTLP_CERTIFICATE", &certificate.ca_file)
            .env("OTEL_BSP_SCHEDULE_DELAY", "50")
            .env("HTTPS_PROXY", &proxy.url)
            .env("NO_PROXY", "other")
            .spawn()
            .unwrap();
        // The command trusts the gateway's own certificate.
        let args = format!("get works --server {address} --token t --ca {}", certificate.cert_file.display());
        eventually(async || {
            let (_, printed) = windrose(&args, &[]).await;
            ensure!(printed.contains("(Unavailable)"), "{printed}");
            Ok(())
        })
        .await;
        tokio::time::timeout(crate::support::WAIT_TIMEOUT, collector.accept()).await.unwrap().unwrap();
    }
}

#[tokio::test]
async fn a_cluster_that_is_too_old_is_refused_before_anything_is_written() {
    let join_token =
        JoinToken { server: "https://127.0.0.1".into(), ca: "c".into(), token: "t".into(), broker: None };
    for (args, minor, complaint) in [
        ("install".to_owned(), "29+", "a hub needs Kubernetes 1.30 or later"),
        (format!("join {}", join_token.encode()), "24", "an agent needs Kubernetes 1.25 or later"),
    ] {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        let cluster = json!({"server": format!("http://{}", listener.local_addr().unwrap())});
        fs::write(&file, kubeconfig(&cluster, "t").to_string()).unwrap();
        // It answers one request, so that any other would fail with another message.
        let api_server = async move {
            let mut client = BufReader::new(listener.accept().await.unwrap().0);
            let mut head = String::new();
            while !head.ends_with("\r\n\r\n") && client.read_line(&mut head).await.unwrap() > 0 {}
            let version = json!({"major": "1", "minor": minor});
            client.write_all(format!("HTTP/1.0 200 OK\r\n\r\n{version}").as_bytes()).await.unwrap();
        };
        let args = format!("{args} --kubeconfig {}", file.path().display());
        let ((succeeded, printed), ()) = tokio::join!(windrose(&args, &[]), api_server);
        assert!(!succeeded && printed.contains(complaint), "{printed}");
    }
}
