//! The client that every service and agent reaches an API server with.

use std::num::NonZeroU32;
use std::process::Stdio;
use std::time::Duration;

use futures::StreamExt;
use futures::future::try_join_all;
use k8s_openapi::api::coordination::v1::Lease;
use kube::Api;
use kube::api::{ListParams, Patch, PatchParams, WatchEvent, WatchParams};
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::net::TcpListener;
use windrose_controller::{RateLimit, connect_with, load_config};

use crate::support::{BINARY, WAIT_TIMEOUT, sandbox};

#[tokio::test]
async fn five_hundred_watches_all_get_events_and_delay_no_probe_or_lease() {
    let config = load_config(Some(sandbox().await.clusters()[0].kubeconfig())).await.unwrap();
    // The listing uses this limit up.
    let limit = RateLimit::new(Duration::from_secs(3600), NonZeroU32::MIN);
    let client = connect_with(config, Some(limit)).unwrap();
    let leases = Api::<Lease>::default_namespaced(client.clone());
    let params = WatchParams::default().fields("metadata.name=watched").disable_bookmarks();

    let check = async {
        // As for any informer, a listing comes first.
        leases.list(&ListParams::default()).await.unwrap();
        let watches = try_join_all((0..500).map(|_| leases.watch(&params, "0"))).await.unwrap();
        let probe = http::Request::get("/livez").body(Vec::new()).unwrap();
        assert_eq!(client.request_text(probe).await.unwrap(), "ok");
        let lease =
            json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": "watched"}});
        leases.patch("watched", &PatchParams::apply("test"), &Patch::Apply(lease)).await.unwrap();
        for watch in watches {
            assert!(matches!(watch.boxed().next().await, Some(Ok(WatchEvent::Added(_)))));
        }
    };
    tokio::time::timeout(WAIT_TIMEOUT, check).await.unwrap();
}

#[tokio::test]
async fn the_agent_offers_only_what_its_tls_flags_allow() {
    let folder = tempfile::tempdir().unwrap();
    let kubeconfig = folder.path().join("kubeconfig");
    for (version, offers_tls_12) in [("VersionTLS12", true), ("VersionTLS13", false)] {
        let server = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let cluster = json!({"server": format!("https://{}", server.local_addr().unwrap())});
        let config = json!({"current-context": "a", "clusters": [{"name": "a", "cluster": cluster}],
            "contexts": [{"name": "a", "context": {"cluster": "a"}}]});
        std::fs::write(&kubeconfig, config.to_string()).unwrap();
        let mut agent = tokio::process::Command::new(BINARY);
        agent.args(["agent", "work", "--spoke-cluster-name=a", "--admin-listen=127.0.0.1:0"]);
        agent.arg("--spoke-kubeconfig").arg(&kubeconfig).arg("--workload-source-config").arg(&kubeconfig);
        let _agent =
            agent.args(["--tls-min-version", version]).stderr(Stdio::null()).kill_on_drop(true).spawn();

        let (mut client, _) = tokio::time::timeout(WAIT_TIMEOUT, server.accept()).await.unwrap().unwrap();
        // A ClientHello has 76 bytes, with its session id, before the length of its cipher suites.
        client.read_exact(&mut [0; 76]).await.unwrap();
        let mut suites = vec![0; client.read_u16().await.unwrap().into()];
        client.read_exact(&mut suites).await.unwrap();
        // The first byte is 0x13 for a suite of TLS 1.3, and from 0xc0 for one of 1.2.
        assert!(suites.chunks(2).any(|suite| suite[0] == 0x13), "{suites:x?}");
        assert_eq!(suites.chunks(2).any(|suite| suite[0] >= 0xc0), offers_tls_12, "{suites:x?}");
    }
}

#[tokio::test]
async fn tls_flags_are_refused_where_the_connection_would_be_plain_text() {
    let folder = tempfile::tempdir().unwrap();
    let unserved = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = unserved.local_addr().unwrap();
    let kubeconfig = json!({"current-context": "a", "contexts": [{"name": "a", "context": {"cluster": "a"}}],
        "clusters": [{"name": "a", "cluster": {"server": format!("https://{address}")}}]});
    std::fs::write(folder.path().join("kubeconfig"), kubeconfig.to_string()).unwrap();
    std::fs::write(folder.path().join("grpc"), format!("url: {address}")).unwrap();
    for line in [
        "agent work --spoke-cluster-name=a --disable-leader-election --workload-source-driver=grpc \
         --workload-source-config=grpc",
        "serve broker --work-driver=grpc --work-driver-config=grpc",
        "serve placement --listen=127.0.0.1:0",
    ] {
        let mut process = tokio::process::Command::new(BINARY);
        process.args(line.split_whitespace()).current_dir(folder.path()).kill_on_drop(true);
        process.args([
            "--kubeconfig=kubeconfig",
            "--admin-listen=127.0.0.1:0",
            "--tls-min-version=VersionTLS13",
        ]);
        let output = tokio::time::timeout(WAIT_TIMEOUT, process.output()).await.unwrap().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && said.contains("plain text"), "{line}: {said}");
    }
}
