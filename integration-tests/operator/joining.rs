//! What `windrose join` does, for an agent that uses the API server and for one that uses the broker alike.

use std::net::SocketAddr;
use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, BufReader};

use super::*;
use crate::broker::until_logged;
use crate::support::ForwardProxy;

/// Runs `join`, and starts the agent once the command waits for it. Returns the agent, and what was printed.
pub(super) async fn join_and_start(
    plane: &ControlPlane,
    args: &str,
    start: impl AsyncFn() -> Process,
) -> (Process, String) {
    let mut command = tokio::process::Command::new(BINARY);
    command.args(args.split(' ')).arg("--kubeconfig").arg(plane.kubeconfig());
    let mut join = command.stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let mut lines = BufReader::new(join.stdout.take().unwrap()).lines();
    let mut printed = String::new();
    let mut agent = None;
    while let Some(line) = lines.next_line().await.unwrap() {
        if line.starts_with("Waiting for the agent to ask to join") && agent.is_none() {
            agent = Some(start().await);
        }
        printed += &format!("{line}\n");
    }
    let output = join.wait_with_output().await.unwrap();
    assert!(output.status.success() && agent.is_some(), "{printed}{output:?}");
    (agent.unwrap(), printed)
}

/// A first join to an address at which nothing listens.
pub(super) async fn a_mistyped_address_fails_with_its_cause(plane: &ControlPlane, args: &str) {
    eventually(async || {
        let (succeeded, printed) = windrose(plane, &format!("{args} --timeout 2s")).await;
        assert!(!succeeded, "{printed}");
        ensure!(printed.contains("Connection refused"), "{printed}");
        Ok(())
    })
    .await;
}

/// Checks that `join` fails with this cause, and leaves the agent's Secrets as they are.
pub(super) async fn is_refused(plane: &ControlPlane, namespace: &str, args: &str, cause: &str) {
    let secrets = async || plane.kubectl(["-n", namespace, "get", "secrets", "-o", "json"]).await.unwrap();
    let before = secrets().await;
    let (succeeded, printed) = windrose(plane, args).await;
    assert!(!succeeded && printed.contains("keeps its settings") && printed.contains(cause), "{printed}");
    assert!(secrets().await == before);
}

/// The agent is stopped. `start` returns once it has reached `server`.
pub(super) async fn a_member_takes_only_a_proxy_that_works(
    plane: &ControlPlane,
    namespace: &str,
    join: &str,
    server: SocketAddr,
    start: impl AsyncFn() -> Process,
) {
    let rest = Rest::of(plane);
    let proxy = ForwardProxy::start("http").await;
    let proxied = format!("{join} --proxy-url {}", proxy.url);
    let stored = async || secret_entries(&rest, &secret(namespace, "hub-kubeconfig-secret")).await;
    let before = stored().await;
    is_refused(plane, namespace, &proxied, "403 Forbidden").await;

    // Nothing checks this form, so the agent must.
    assert!(windrose(plane, &format!("{proxied} --secret-only")).await.0);
    let agent = start().await;
    until_logged(&agent, &["keeping the stored CA and proxy"]).await;
    assert!(stored().await == before);
    proxy.route(&server.to_string(), server);
    eventually(async || {
        let address = proxy.address.to_string();
        let is_stored =
            stored().await.iter().any(|(_, value)| String::from_utf8_lossy(value).contains(&address));
        ensure!(is_stored, "no proxy is stored");
        Ok(())
    })
    .await;
    agent.stop().await.unwrap();

    let (succeeded, printed) = windrose(plane, &format!("{join} --proxy-url=")).await;
    assert!(succeeded && printed.contains("the hub accepts it"), "{printed}");
    start().await.stop().await.unwrap();
    assert!(stored().await == before, "the certificate or the key has changed, or the proxy has stayed");
}

/// The agent is stopped. It is given a certificate as if from a hub that had this address before.
pub(super) async fn another_hub_at_the_same_address_is_joined_anew(
    plane: &ControlPlane,
    namespace: &str,
    join: &str,
    server: SocketAddr,
    spawn: impl AsyncFn() -> Process,
) {
    let rest = Rest::of(plane);
    let path = secret(namespace, "hub-kubeconfig-secret");
    let (_, pem) = secret_entries(&rest, &path).await.into_iter().find(|(key, _)| key == "tls.crt").unwrap();
    let user = windrose_certs::Certificate::parse(&pem).unwrap().subject.user;
    let mut params = rcgen::CertificateParams::default();
    params.distinguished_name.push(rcgen::DnType::CommonName, user);
    let key = rcgen::KeyPair::generate().unwrap();
    let foreign = json!({"tls.crt": params.self_signed(&key).unwrap().pem(), "tls.key": key.serialize_pem()});
    rest.merge(&path, json!({"stringData": foreign})).await;

    let proxy = ForwardProxy::start("http").await;
    proxy.route(&server.to_string(), server);
    let (agent, printed) = join_and_start(plane, &format!("{join} --proxy-url {}", proxy.url), spawn).await;
    assert!(printed.contains("The agent is asking to join"), "{printed}");
    agent.stop().await.unwrap();
}
