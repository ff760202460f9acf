//! A cluster's life on a hub whose Kubernetes API its agent never reaches.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use tonic::Code;
use windrose_api::HubService;
use windrose_api::cluster::GRPC_SIGNER;
use windrose_certs::{Certificate, PrivateKey, Subject};
use windrose_cloudevents::resync::SpecResync;
use windrose_cloudevents::{Action, DataType, GrpcClient, object, to_kube_status};
use windrose_install::agent::{BOOTSTRAP_SECRET, NAMESPACE};
use windrose_rbac::ServiceIdentity;
use windrose_sandbox::{Options, SYSTEM_NAMESPACE, Sandbox, TcpProxy, Traffic};

use super::rotation::{TRUSTED, an_agent_outlives_its_ca};
use super::{agent_of, client, is_condition_true, managed_cluster, until_logged};
use crate::agent::case::cluster_grant;
use crate::agent::drivers::Brokers;
use crate::agent::objects::{Server, WORK_API, cluster_scoped, with};
use crate::support::{BINARY, Cli, Rest, config_map, eventually};

const NAME: &str = "edge";
const ADDON_API: &str = "addon.open-cluster-management.io/v1alpha1";
const REQUESTS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
const CLUSTER_LABEL: &str = "open-cluster-management.io/cluster-name";

/// A cluster that joins through a broker, and the hub that it joins.
struct JoinFixture<'a> {
    sandbox: &'a Sandbox,
    hub: Server,
    cluster: Server,
    /// The agent's copy of its Secret.
    dir: PathBuf,
}

#[tokio::test]
async fn a_cluster_joins_and_runs_through_the_broker_alone() {
    let sandbox = &Sandbox::start(&Options { clusters: 1, ..Options::new(BINARY) }, |_| {}).await.unwrap();
    let process_group = sandbox.process_group();
    let plane = sandbox.hub();
    let rule = json!({"apiGroups": ["certificates.k8s.io"], "resources": ["signers"], "verbs": ["approve"],
                      "resourceNames": [GRPC_SIGNER]});
    plane
        .apply(cluster_grant("grpc-approver", (SYSTEM_NAMESPACE, "sandbox-user"), &json!([rule])))
        .await
        .unwrap();
    let brokers = Brokers::new(process_group).unwrap();
    let address = process_group.reserve_address().unwrap();
    let account = plane
        .install_identity(&ServiceIdentity::of_service(HubService::Broker, SYSTEM_NAMESPACE))
        .await
        .unwrap();
    let broker = sandbox.jaeger().collect_from(brokers.replica(address, account.kubeconfig()));
    let broker = broker.start().await.unwrap();
    let registration = plane
        .install_identity(&ServiceIdentity::of_service(HubService::Registration, SYSTEM_NAMESPACE))
        .await
        .unwrap();
    // The sandbox's own replica has no signer, so this replica must not share the signing requests with it.
    let args = ["serve", "registration", "--disable-leader-election"];
    let signing = process_group.windrose("signing", BINARY, args).unwrap();
    let _signing =
        (signing.flag("--kubeconfig", registration.kubeconfig()).flag("--namespace", SYSTEM_NAMESPACE))
            .flag("--listen", process_group.reserve_address().unwrap().to_string())
            // With their backdating, such certificates are due for renewal within seconds.
            .args(["--enabled-registration-drivers=csr,grpc", "--grpc-signing-duration=85s"])
            .args(["--feature-gates=ManagedClusterAutoApproval=true"])
            .flag("--auto-approved-grpc-users", format!("system:serviceaccount:{SYSTEM_NAMESPACE}:{TRUSTED}"))
            .flag("--grpc-ca-file", &brokers.signer[0])
            .flag("--grpc-key-file", &brokers.signer[1])
            .start()
            .await
            .unwrap();

    // The agent is given the address of the hub's API only for its add-ons, and nothing answers there.
    let dead = TcpProxy::to(process_group, plane.address()).unwrap();
    dead.set_traffic(Traffic::Cut);
    let useless = plane.service_account("default", "nobody").await.unwrap();
    let bootstrap = brokers.file(&stored_by_join(sandbox, &brokers, address).await);
    let mut identity = ServiceIdentity::of_agent_on_cluster(NAME);
    identity.cluster_wide.as_mut().unwrap().1.metadata.name = Some("windrose-agent-edge".into());
    let on_cluster = sandbox.clusters()[0].install_identity(&identity).await.unwrap();
    let dir = process_group.scratch().join("edge-credentials");
    let agent = process_group.windrose("edge-agent", BINARY, ["agent", "--disable-leader-election"]).unwrap();
    let agent = (sandbox.jaeger().collect_from(agent))
        .args(["--cluster-name", NAME, "--namespace", NAME, "--registration-auth=grpc"])
        .args([
            "--addon-kubeclient-registration-auth=token",
            "--spoke-external-server-urls=https://edge.example",
        ])
        .flag("--grpc-bootstrap-config", &bootstrap)
        .flag("--bootstrap-kubeconfig", dead.kubeconfig(&useless).unwrap())
        .flag("--spoke-kubeconfig", on_cluster.kubeconfig())
        .flag("--hub-kubeconfig-dir", &dir)
        .spawn()
        .unwrap();
    let fixture = JoinFixture {
        sandbox,
        hub: Server(Rest::of(plane)),
        cluster: Server(Rest::of(&sandbox.clusters()[0])),
        dir,
    };

    until_logged(&agent, &["waiting for the hub to approve"]).await;
    assert!(
        Cli(sandbox).ok("cluster accept edge").await.contains("windrose-bootstrap"),
        "it names who asked"
    );
    let joined = fixture
        .hub
        .until(&managed_cluster(NAME), |live| is_condition_true(live, "ManagedClusterConditionAvailable"))
        .await;
    assert_eq!(joined["spec"]["managedClusterClientConfigs"][0]["url"], "https://edge.example");
    assert!(joined["status"]["version"]["kubernetes"].is_string());
    fixture.deploy("first").await;
    fixture.traces_the_work("first").await;
    fixture.keeps_its_lease_and_renews_its_certificate().await;
    fixture.gets_credentials_for_an_add_on().await;
    fixture.speaks_for_no_other_cluster().await;

    // Neither side needs the join token again.
    std::fs::write(&bootstrap, std::fs::read_to_string(brokers.grpc_config(address, "expired")).unwrap())
        .unwrap();
    assert!(agent.exited().await.success());
    broker.restart().await.unwrap();
    agent.restart().await.unwrap();
    fixture.deploy("second").await;

    // An open stream ends when the cluster loses its permissions.
    let grpc = fixture.connect_as_agent().await;
    let mut works = grpc.subscribe(&agent_of(NAME), DataType::Works).await.unwrap();
    Cli(sandbox).ok("cluster deny edge").await;
    eventually(async || {
        let refusal = grpc.subscribe(&agent_of(NAME), DataType::Works).await.err().context("it is let in")?;
        ensure!(refusal.code() == Code::PermissionDenied, "{refusal}");
        Ok(())
    })
    .await;
    fixture.hub.merge(&work("second"), json!({"metadata": {"labels": {"changed": "yes"}}})).await;
    assert!(works.next().await.is_err());

    agent.kill();
    an_agent_outlives_its_ca(sandbox, &brokers, &account).await;
}

/// The bootstrap file that `windrose join` leaves for an agent behind a broker.
async fn stored_by_join(sandbox: &Sandbox, brokers: &Brokers, address: SocketAddr) -> String {
    let cluster = &sandbox.clusters()[0];
    let command = Cli(sandbox).ok("cluster token").await;
    let join = async |broker: &str, ca: &PathBuf| {
        let join_token = command.split_whitespace().last().unwrap();
        let kubeconfig = cluster.kubeconfig().display();
        let flags =
            format!("--secret-only --kubeconfig {kubeconfig} --broker {broker} --broker-ca {}", ca.display());
        Cli(sandbox).run(&format!("join {join_token} {flags}"), "").await
    };
    assert!(join("https://broker", &brokers.serving.ca_file).await.unwrap_err().contains("HOST:PORT"));
    assert!(join(&address.to_string(), &brokers.serving.key_file).await.unwrap_err().contains("no key"));
    join(&address.to_string(), &brokers.serving.ca_file).await.unwrap();
    let read = ["get", "secret", BOOTSTRAP_SECRET, "-n", NAMESPACE, "-o"];
    let entry = r#"go-template={{index .data "config.yaml" | base64decode}}"#;
    cluster.kubectl(read.into_iter().chain([entry])).await.unwrap()
}

fn in_cluster_namespace(api_version: &str, kind: &str, name: &str, body: Value) -> Value {
    with(&cluster_scoped(api_version, kind, name, body), json!({"metadata": {"namespace": NAME}}))
}

fn work(name: &str) -> Value {
    in_cluster_namespace(
        WORK_API,
        "ManifestWork",
        name,
        json!({"spec": {"workload": {"manifests": [config_map(name, "1")]}}}),
    )
}

impl JoinFixture<'_> {
    async fn deploy(&self, name: &str) {
        self.hub.create(&work(name)).await;
        self.hub.until(&work(name), |live| is_condition_true(live, "Available")).await;
    }

    async fn traces_the_work(&self, name: &str) {
        let stamp = self.hub.get(&work(name)).await["status"]["traceparent"].take();
        let id = stamp.as_str().unwrap().split('-').nth(1).unwrap();
        eventually(async || {
            let trace = self.sandbox.jaeger().trace(id).await?;
            let span = |name: &str| {
                let mut spans = trace["spans"].as_array().into_iter().flatten();
                spans
                    .find(|span| span["operationName"] == format!("{NAME}: {name}"))
                    .with_context(|| trace.to_string())
            };
            for pair in ["send ManifestWork", "apply ManifestWork", "store status"].windows(2) {
                assert_eq!(span(pair[1])?["references"][0]["spanID"], span(pair[0])?["spanID"], "{pair:?}");
            }
            Ok(())
        })
        .await;
    }

    async fn keeps_its_lease_and_renews_its_certificate(&self) {
        let read = || Certificate::parse(&std::fs::read(self.dir.join("tls.crt")).unwrap()).unwrap();
        let first = read();
        let lease =
            in_cluster_namespace("coordination.k8s.io/v1", "Lease", "managed-cluster-lease", json!({}));
        let renewed = self.hub.get(&lease).await["spec"]["renewTime"].take();
        self.hub.merge(&managed_cluster(NAME), json!({"spec": {"leaseDurationSeconds": 59}})).await;
        self.hub.until(&lease, |live| live["spec"]["renewTime"] != renewed).await;
        eventually(async || {
            (read().fingerprint != first.fingerprint).then_some(()).context("it is not renewed")
        })
        .await;
        let requests =
            self.hub.0.list(&format!("{REQUESTS}?labelSelector={CLUSTER_LABEL}%3D{NAME}")).await.unwrap();
        assert!(requests.iter().all(|csr| csr["spec"]["signerName"] == GRPC_SIGNER));
    }

    /// A token, and a certificate from a signer of the add-on's own.
    async fn gets_credentials_for_an_add_on(&self) {
        let [certificate, key] = ["crt", "key"].map(|extension| {
            std::fs::read_to_string(
                self.sandbox.process_group().scratch().join(format!("grpc-signer.{extension}")),
            )
            .unwrap()
        });
        let pair = json!({"tls.crt": certificate, "tls.key": key});
        let data = json!({"metadata": {"namespace": SYSTEM_NAMESPACE}, "stringData": pair});
        self.hub.create(&cluster_scoped("v1", "Secret", "probe-ca", data)).await;
        let signer = json!({"signerName": "example.com/probe", "signingCA": {"name": "probe-ca"}});
        let template = json!({"spec": {
            "addonName": "probe",
            "agentSpec": {"workload": {"manifests": [config_map("probe", "1")]}},
            "registration": [{"type": "KubeClient"}, {"type": "CustomSigner", "customSigner": signer}],
        }});
        let settings = json!({"spec": {"agentInstallNamespace": "default"}});
        let group = "addon.open-cluster-management.io";
        let configs = json!({"spec": {"supportedConfigs": [
            {"group": group, "resource": "addontemplates", "defaultConfig": {"name": "probe"}},
            {"group": group, "resource": "addondeploymentconfigs",
             "defaultConfig": {"name": "probe", "namespace": NAME}},
        ]}});
        let addon = in_cluster_namespace(ADDON_API, "ManagedClusterAddOn", "probe", json!({"spec": {}}));
        self.hub.create(&cluster_scoped(ADDON_API, "AddOnTemplate", "probe", template)).await;
        self.hub.create(&in_cluster_namespace(ADDON_API, "AddOnDeploymentConfig", "probe", settings)).await;
        self.hub.create(&cluster_scoped(ADDON_API, "ClusterManagementAddOn", "probe", configs)).await;
        self.hub.create(&addon).await;
        self.hub
            .until(&addon, |live| {
                is_condition_true(live, "TokenRefreshed")
                    && is_condition_true(live, "ClusterCertificateRotated")
            })
            .await;
        let secret = cluster_scoped(
            "v1",
            "Secret",
            "probe-hub-kubeconfig",
            json!({"metadata": {"namespace": "default"}}),
        );
        assert!(self.cluster.get(&secret).await["data"]["token"].is_string());

        // Open Cluster Management's agent follows add-ons in the other version.
        let grpc = self.connect_as_agent().await;
        let mut addons = grpc.subscribe(&agent_of(NAME), DataType::BetaAddons).await.unwrap();
        grpc.publish(SpecResync::default().event(DataType::BetaAddons, NAME, NAME)).await.unwrap();
        let beta: Value = addons.next().await.unwrap().data().unwrap();
        assert_eq!(beta["apiVersion"], "addon.open-cluster-management.io/v1beta1");
        let stale = with(&beta, json!({"metadata": {"resourceVersion": "1"}}));
        let refusal = grpc
            .publish(object::event(DataType::BetaAddons.status(Action::Update), NAME, NAME, &stale))
            .await;
        assert!(to_kube_status(&refusal.unwrap_err()).is_conflict());

        self.hub.delete(&addon).await;
        self.cluster.until(&secret, Value::is_null).await;
    }

    /// A renewal replaces the key and then the certificate, and no connection can be made in between.
    async fn connect_as_agent(&self) -> GrpcClient {
        let grpc = client(&self.dir.join("config.yaml"));
        eventually(async || Ok(grpc.subscribe(&agent_of(NAME), DataType::Works).await.map(drop)?)).await;
        grpc
    }

    async fn speaks_for_no_other_cluster(&self) {
        let grpc = self.connect_as_agent().await;
        let send = async |kind, cluster, object: &Value| {
            grpc.publish(object::event(kind, NAME, cluster, object)).await.err().map(|error| error.code())
        };
        let agent_user = "system:open-cluster-management:cluster1:cluster1";
        let groups = vec!["system:open-cluster-management:cluster1".to_owned()];
        let subject = Subject { user: agent_user.to_owned(), groups, units: Vec::new() };
        let pem =
            k8s_openapi::ByteString(PrivateKey::generate().unwrap().request(&subject, &[]).unwrap().into());
        let request = json!({
            "metadata": {"name": "forged", "labels": {CLUSTER_LABEL: "cluster1"}},
            "spec": {"request": pem, "signerName": GRPC_SIGNER, "usages": ["client auth"]},
        });
        let lease = json!({"metadata": {"name": "managed-cluster-lease", "namespace": "cluster1"}});
        for (kind, object) in [
            (DataType::Clusters.status(Action::Update), self.hub.get(&managed_cluster("cluster1")).await),
            (DataType::SigningRequests.spec(Action::Create), request),
            (DataType::Leases.spec(Action::Update), lease),
        ] {
            for claimed in [NAME, "cluster1"] {
                assert_eq!(
                    send(kind, claimed, &object).await,
                    Some(Code::PermissionDenied),
                    "{kind} as {claimed}"
                );
            }
            let refusal = grpc.subscribe(&agent_of("cluster1"), kind.data).await.err().unwrap();
            assert_eq!(refusal.code(), Code::PermissionDenied, "{kind}");
        }

        // For its own cluster the agent may record events, but not choose labels.
        eventually(async || {
            let live = self.hub.get(&managed_cluster(NAME)).await;
            let labelled = with(&live, json!({"metadata": {"labels": {"env": "prod"}}}));
            let refusal = send(DataType::Clusters.spec(Action::Update), NAME, &labelled).await;
            ensure!(refusal.is_none(), "{refusal:?}");
            Ok(())
        })
        .await;
        assert!(self.hub.get(&managed_cluster(NAME)).await["metadata"]["labels"]["env"].is_null());
        let time = "2026-01-01T00:00:00.000000Z";
        let event = json!({
            "eventTime": time, "type": "Normal", "reason": "Seen", "action": "Look",
            "reportingController": "example.com/agent", "reportingInstance": NAME,
            "regarding": {"kind": "ManagedCluster", "namespace": NAME, "name": NAME},
        });
        let event = in_cluster_namespace("events.k8s.io/v1", "Event", "edge.1", event);
        let repeated = with(&event, json!({"series": {"count": 2, "lastObservedTime": time}}));
        assert_eq!(send(DataType::Events.spec(Action::Create), NAME, &event).await, None);
        assert_eq!(send(DataType::Events.spec(Action::Update), NAME, &repeated).await, None);
        assert_eq!(self.hub.get(&event).await["series"]["count"], 2);
    }
}
