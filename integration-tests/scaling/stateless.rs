//! The gateway and the webhook gain and lose replicas under load, behind one address as in a cluster.
//!
//! A call may be cut off with its replica. None may get a wrong answer, and the next must get through.

use std::cell::Cell;
use std::net::SocketAddr;

use anyhow::{Result, bail, ensure};
use http::Method;
use serde_json::json;
use tonic::Code;
use tonic::transport::Channel;
use windrose_admission::VALIDATE_WORK;
use windrose_api::HubService;
use windrose_proto::v1::placement_service_client::PlacementServiceClient;
use windrose_proto::v1::{ApplyPlacementRequest, GetPlacementRequest};
use windrose_rbac::ServiceIdentity;
use windrose_sandbox::{ProcessGroup, ProcessSpec, SYSTEM_NAMESPACE, TcpProxy, Traffic};

use crate::support::{BINARY, Grpc, Rest, config_map, eventually, sandbox};

/// Addresses for three replicas, and a proxy that forwards to whichever of them run.
struct ReplicaPool {
    process_group: ProcessGroup,
    addresses: [SocketAddr; 3],
    proxy: TcpProxy,
}

impl ReplicaPool {
    fn new(process_group: &ProcessGroup) -> Self {
        let addresses = [(); 3].map(|()| process_group.reserve_address().unwrap());
        Self {
            process_group: process_group.clone(),
            addresses,
            proxy: TcpProxy::across(process_group, addresses.into()).unwrap(),
        }
    }

    /// Repeats `round` throughout, and waits for each replica to count some of it in `metric`.
    async fn goes_to_three_and_back(
        &self,
        service: &str,
        configure: impl Fn(ProcessSpec) -> ProcessSpec,
        metric: &str,
        round: impl AsyncFn() -> Result<()>,
    ) {
        let start = async |number: usize| {
            let process_spec = self.process_group.windrose(
                &format!("scaled-{service}-{number}"),
                BINARY,
                ["serve", service],
            );
            let process_spec = process_spec.unwrap().flag("--listen", self.addresses[number].to_string());
            configure(process_spec).start().await.unwrap()
        };
        let rounds = Cell::new(0);
        // Waits for two rounds, since the first may have begun before the latest change of replicas.
        let goes_on = async || {
            let goal = rounds.get() + 2;
            eventually(async || if rounds.get() >= goal { Ok(()) } else { bail!("no call gets through") })
                .await;
        };
        let first = start(0).await;
        let load = async {
            loop {
                eventually(&round).await;
                rounds.set(rounds.get() + 1);
            }
        };
        let scenario = async {
            goes_on().await;
            let (second, third) = tokio::join!(start(1), start(2));
            for replica in [&first, &second, &third] {
                eventually(async || {
                    ensure!(replica.metric(metric, &[]).await? > 0.0, "{} has had no call", replica.name());
                    Ok(())
                })
                .await;
            }
            first.kill();
            goes_on().await;
            assert!(second.stop().await.unwrap().success());
            goes_on().await;
        };
        tokio::select! {
            () = load => {}
            () = Box::pin(scenario) => {}
        }
    }
}

#[tokio::test]
async fn what_one_gateway_writes_any_other_reads() {
    let sandbox = sandbox().await;
    let pool = ReplicaPool::new(sandbox.process_group());
    let grpc = Grpc::of(sandbox);
    let asked = Cell::new(0);
    let backend = format!("placement=https://{}", sandbox.service_address(HubService::Placement).unwrap());
    let configure = |process_spec: ProcessSpec| {
        process_spec.flag("--backend", &backend).flag("--backend-ca-file", sandbox.ca_file())
    };
    let connect = || {
        let endpoint = Channel::from_shared(format!("http://{}", pool.proxy.address())).unwrap();
        PlacementServiceClient::new(endpoint.connect_lazy())
    };
    let cut_off = |status: tonic::Status| {
        assert!(matches!(status.code(), Code::Unavailable | Code::Unknown | Code::Cancelled), "{status}");
        status
    };
    let round = async || {
        asked.set(asked.get() + 1);
        let metadata = json!({"name": "gateways", "labels": {"round": asked.get().to_string()}});
        let placement = json!({"apiVersion": "cluster.open-cluster-management.io/v1beta1", "kind": "Placement",
                               "metadata": metadata, "spec": {"numberOfClusters": 0}});
        let apply = ApplyPlacementRequest { document: placement.to_string(), ..Default::default() };
        connect().apply_placement(grpc.request(apply)).await.map_err(cut_off)?;
        let get = GetPlacementRequest { namespace: "default".into(), name: "gateways".into() };
        let read = connect().get_placement(grpc.request(get)).await.map_err(cut_off)?.into_inner();
        let seen: u32 = read.placement.unwrap().metadata.unwrap().labels["round"].parse()?;
        // A write that was cut off may land late, and the round is then made again.
        ensure!(seen == asked.get(), "round {} reads round {seen}", asked.get());
        Ok(())
    };
    pool.goes_to_three_and_back("gateway", configure, "windrose_grpc_calls_total", round).await;
    sandbox.hub().kubectl(["delete", "placement", "gateways"]).await.unwrap();
}

#[tokio::test]
async fn every_webhook_gives_the_same_verdicts() {
    let sandbox = sandbox().await;
    let pool = ReplicaPool::new(sandbox.process_group());
    let hub = sandbox.hub();
    let tls = sandbox.process_group().issue_certificate("scaled-webhook").unwrap();
    let account = hub
        .install_identity(&ServiceIdentity::of_service(HubService::Webhook, SYSTEM_NAMESPACE))
        .await
        .unwrap();
    // The sandbox's own webhook would admit both works, so a refusal comes from these replicas.
    let configure = |process_spec: ProcessSpec| {
        (process_spec.flag("--kubeconfig", account.kubeconfig()).flag("--manifest-limit", "200"))
            .flag("--tls-cert-file", &tls.cert_file)
            .flag("--tls-private-key-file", &tls.key_file)
    };
    let labels = json!({"scaled": "webhook"});
    let ca = k8s_openapi::ByteString(std::fs::read(&tls.ca_file).unwrap());
    let hook = json!({
        "name": "scaled.windrose.dev", "admissionReviewVersions": ["v1"], "sideEffects": "None",
        "clientConfig": {"url": format!("https://{}{VALIDATE_WORK}", pool.proxy.address()), "caBundle": ca},
        "objectSelector": {"matchLabels": labels},
        "rules": [{"apiGroups": ["work.open-cluster-management.io"], "apiVersions": ["*"],
                   "resources": ["manifestworks"], "operations": ["CREATE"]}],
    });
    let hooks = json!({"apiVersion": "admissionregistration.k8s.io/v1",
                       "kind": "ValidatingWebhookConfiguration",
                       "metadata": {"name": "scaled"}, "webhooks": [hook]});
    hub.apply([hooks]).await.unwrap();

    let rest = Rest::of(hub);
    let is_enforced = Cell::new(false);
    let admits = async |bytes: usize| {
        let work = json!({"apiVersion": "work.open-cluster-management.io/v1", "kind": "ManifestWork",
                          "metadata": {"name": "scaled", "labels": labels},
                          "spec": {"workload": {"manifests": [config_map("scaled", &"x".repeat(bytes))]}}});
        let path = "/apis/work.open-cluster-management.io/v1/namespaces/default/manifestworks?dryRun=All";
        match rest.send(Method::POST, path, Some(work)).await {
            Err(error) if error.to_string().contains("the limit is 200") => Ok(false),
            answer => answer.map(|_| true),
        }
    };
    let round = async || {
        // The API server would keep to the connection that it has.
        [Traffic::Cut, Traffic::Flowing].into_iter().for_each(|traffic| pool.proxy.set_traffic(traffic));
        let verdicts = [admits(1).await?, admits(200).await?];
        ensure!(is_enforced.get() || !verdicts[1], "the API server does not ask yet");
        is_enforced.set(true);
        assert_eq!(verdicts, [true, false]);
        Ok(())
    };
    pool.goes_to_three_and_back("webhook", configure, "windrose_webhook_duration_seconds_count", round).await;
    hub.kubectl(["delete", "validatingwebhookconfiguration", "scaled"]).await.unwrap();
}
