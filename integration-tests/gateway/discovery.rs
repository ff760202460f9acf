//! Replicas that the gateway finds in EndpointSlices and reaches by TLS.

use std::net::SocketAddr;

use anyhow::ensure;
use serde_json::{Value, json};
use tonic::Code;
use tonic::transport::Channel;
use windrose_proto::v1::operator_service_client::OperatorServiceClient;
use windrose_sandbox::Process;

use crate::support::{BINARY, Grpc, Rest, WAIT_TIMEOUT, eventually, sandbox};

const NAMESPACE: &str = "discovery";
const SERVICE: &str = "api.discovery.svc";

/// The API server takes a loopback address only as a name. The gateway dials whatever a slice holds.
fn slice(name: &str, service: &str, address: SocketAddr, ready: bool) -> Value {
    json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "FQDN",
        "metadata": {"name": name, "namespace": NAMESPACE, "labels": {"kubernetes.io/service-name": service}},
        "ports": [{"name": "https", "port": address.port()}],
        "endpoints": [{"addresses": [address.ip()], "conditions": {"ready": ready}}],
    })
}

async fn calls(replica: &Process) -> f64 {
    replica.metric("windrose_grpc_calls_total", &[]).await.unwrap()
}

#[tokio::test]
async fn calls_follow_the_endpoint_slices_and_no_log_holds_a_token() {
    let sandbox = sandbox().await;
    let process_group = sandbox.process_group();
    let hub = sandbox.hub();
    let account = hub.service_account(NAMESPACE, "gateway").await.unwrap();
    let kubectl = async |line: &str| hub.kubectl(line.split(' ').chain(["-n", NAMESPACE])).await.unwrap();
    kubectl("create role gateway --verb=list,watch --resource=endpointslices").await;
    kubectl("create rolebinding gateway --role=gateway --serviceaccount=discovery:gateway").await;

    let pair = rcgen::generate_simple_self_signed([SERVICE.to_owned()]).unwrap();
    let [certificate, key] =
        ["discovery.crt", "discovery.key"].map(|name| process_group.scratch().join(name));
    std::fs::write(&certificate, pair.cert.pem()).unwrap();
    std::fs::write(&key, pair.signing_key.serialize_pem()).unwrap();
    let serve = |word: &str, address: SocketAddr| {
        let process_spec =
            process_group.windrose(&format!("{word}-{}", address.port()), BINARY, ["serve", word]).unwrap();
        let process_spec =
            process_spec.flag("--listen", address.to_string()).flag("--kubeconfig", account.kubeconfig());
        process_spec.env("RUST_LOG", "trace")
    };
    // The operator's API has no controller, so these take no work from the sandbox's own services.
    let replica = async |address| {
        let process_spec = serve("operator", address).flag("--tls-cert-file", &certificate);
        process_spec.flag("--tls-private-key-file", &key).start().await.unwrap()
    };
    let [front, first, second] = [(); 3].map(|()| process_group.reserve_address().unwrap());
    let replicas = [replica(first).await, replica(second).await];
    hub.apply([slice("first", "api", first, true), slice("other", "other", second, true)]).await.unwrap();
    let gateway = serve("gateway", front).flag("--backend", format!("operator=https://{SERVICE}"));
    let gateway = gateway.args(["--discover-replicas"]).flag("--backend-ca-file", &certificate);
    let gateway = gateway.start().await.unwrap();

    let channel = Channel::from_shared(format!("http://{front}")).unwrap().connect_lazy();
    // The token has no permission for this call, and only a replica can tell.
    let call = async || {
        let request = Grpc::of(sandbox).request(Default::default());
        let refusal = OperatorServiceClient::new(channel.clone()).list_installations(request).await;
        assert_eq!(refusal.unwrap_err().code(), Code::PermissionDenied);
    };
    let six_calls_go = async |expected: [f64; 2]| {
        let serving = expected.iter().filter(|&&calls| calls > 0.0).count() as f64;
        eventually(async || {
            let known = gateway.metric("windrose_gateway_replicas", &[("health", "serving")]).await?;
            ensure!(known == serving, "the gateway uses {known} replicas");
            let before = [calls(&replicas[0]).await, calls(&replicas[1]).await];
            for _ in 0..6 {
                call().await;
            }
            let got = [calls(&replicas[0]).await - before[0], calls(&replicas[1]).await - before[1]];
            ensure!(got == expected, "the replicas got {got:?} calls");
            Ok(())
        })
        .await;
    };
    six_calls_go([6.0, 0.0]).await;
    hub.apply([slice("second", "api", second, true)]).await.unwrap();
    six_calls_go([3.0, 3.0]).await;
    // One of two calls goes to the replica that hangs, and is answered by the other.
    replicas[0].pause().unwrap();
    tokio::time::timeout(WAIT_TIMEOUT, async { [call().await, call().await] }).await.unwrap();
    replicas[0].resume().unwrap();
    six_calls_go([3.0, 3.0]).await;

    hub.apply([slice("first", "api", first, false)]).await.unwrap();
    six_calls_go([0.0, 6.0]).await;
    hub.apply([slice("first", "api", first, true)]).await.unwrap();
    Rest::of(hub)
        .delete(&format!("/apis/discovery.k8s.io/v1/namespaces/{NAMESPACE}/endpointslices/second"))
        .await;
    six_calls_go([6.0, 0.0]).await;

    let signature = sandbox.token().rsplit('.').next().unwrap();
    for process in replicas.iter().chain([&gateway]) {
        let log = process.log();
        assert!(log.contains("TRACE") && !log.contains(&signature[..20]), "{}", process.name());
    }
}
