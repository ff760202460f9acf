//! A hub with a few rollouts over a few clusters, the status service, and a gateway in front of it.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tonic::Request;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{self, ClientTlsConfig, Endpoint};
use windrose_api::{HubService, crds};
use windrose_proto::v1::GetClusterStatusRequest;
use windrose_proto::v1::status_service_client::StatusServiceClient;
use windrose_rbac::ServiceIdentity;
use windrose_sandbox::{
    ControlPlane, Controllers, Jaeger, Process, ProcessGroup, ProcessSpec, SYSTEM_NAMESPACE,
    ServingCertificate,
};

const BINARY: &str = env!("CARGO_BIN_EXE_windrose");
pub(crate) const CLUSTERS: u32 = 10;
pub(crate) const ROLLOUTS: i32 = 5;
pub(crate) const NAMESPACE: &str = "default";

/// The running processes under measurement, and the endpoints that reach the status service.
pub(crate) struct GatewaySetup {
    pub gateway: Process,
    pub status: Process,
    pub hub: ControlPlane,
    pub through_gateway: Endpoint,
    pub direct: Endpoint,
    token: AsciiMetadataValue,
    _jaeger: Option<Jaeger>,
}

pub(crate) fn cluster(number: u32) -> String {
    format!("cluster{}", number % CLUSTERS)
}

impl GatewaySetup {
    pub(crate) async fn start(traced: bool) -> Result<Self> {
        let process_group = ProcessGroup::new()?;
        let hub = ControlPlane::start(&process_group, "hub", &crds::hub(), Controllers::None).await?;
        let jaeger = if traced { Some(Jaeger::start(&process_group).await?) } else { None };
        let reader = hub.service_account(NAMESPACE, "reader").await?;
        hub.apply(objects()).await?;

        let service = async |service: HubService, address: SocketAddr| {
            let credentials =
                hub.install_identity(&ServiceIdentity::of_service(service, SYSTEM_NAMESPACE)).await?;
            let process_spec = process_group.windrose(service.name(), BINARY, ["serve", service.name()])?;
            let process_spec = process_spec
                .flag("--kubeconfig", credentials.kubeconfig())
                .flag("--namespace", SYSTEM_NAMESPACE);
            anyhow::Ok(process_spec.flag("--listen", address.to_string()))
        };
        // These services create the works, and are stopped before anything is measured.
        let mut makers = Vec::new();
        for maker in [HubService::Registration, HubService::Placement, HubService::Fanout] {
            makers.push(service(maker, process_group.reserve_address()?).await?.start().await?);
        }
        let front = process_group.reserve_address()?;
        let back = process_group.reserve_address()?;
        let tls = process_group.issue_certificate("windrose")?;
        let start = async |process_spec: ProcessSpec| {
            let process_spec =
                jaeger.iter().fold(process_spec, |process_spec, jaeger| jaeger.collect_from(process_spec));
            process_spec
                .flag("--tls-cert-file", &tls.cert_file)
                .flag("--tls-private-key-file", &tls.key_file)
                .start()
                .await
        };
        // The limits are checked as usual, but one token stands for many callers.
        let gateway = (process_group.windrose("gateway", BINARY, ["serve", "gateway"])?)
            .args(["--max-calls-per-second=1000000", "--max-streams-per-caller=10000"])
            .flag("--listen", front.to_string())
            .flag("--backend", format!("status=https://{back}"))
            .flag("--backend-ca-file", &tls.ca_file);
        let status = start(service(HubService::Status, back).await?).await?;
        let gateway = start(gateway).await?;
        let setup = Self {
            gateway,
            status,
            hub,
            through_gateway: endpoint(front, &tls)?,
            direct: endpoint(back, &tls)?,
            token: format!("Bearer {}", reader.token()).parse()?,
            _jaeger: jaeger,
        };
        tokio::time::timeout(Duration::from_secs(120), setup.wait_for_works())
            .await
            .context("making works")??;
        drop(makers);
        Ok(setup)
    }

    async fn wait_for_works(&self) -> Result<()> {
        let mut client = StatusServiceClient::connect(self.through_gateway.clone()).await?;
        for cluster in (0..CLUSTERS).map(cluster) {
            let ask = GetClusterStatusRequest { cluster, ..Default::default() };
            while client.get_cluster_status(self.request(ask.clone())).await?.get_ref().total_size < ROLLOUTS
            {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
        Ok(())
    }

    pub(crate) fn request<M>(&self, message: M) -> Request<M> {
        let mut request = Request::new(message);
        request.metadata_mut().insert("authorization", self.token.clone());
        request
    }
}

fn endpoint(address: SocketAddr, tls: &ServingCertificate) -> Result<Endpoint> {
    let ca = transport::Certificate::from_pem(std::fs::read(&tls.ca_file)?);
    Ok(Endpoint::from_shared(format!("https://{address}"))?
        .tls_config(ClientTlsConfig::new().ca_certificate(ca))?)
}

fn objects() -> Vec<Value> {
    let ocm = |api: &str, kind: &str, metadata: Value, spec: Value| {
        let api = api.replace('/', ".open-cluster-management.io/");
        json!({"apiVersion": api, "kind": kind, "metadata": metadata, "spec": spec})
    };
    let named = |name: &str| json!({"name": name, "namespace": NAMESPACE});
    let rbac = "rbac.authorization.k8s.io";
    let mut objects = vec![
        json!({"apiVersion": format!("{rbac}/v1"), "kind": "ClusterRole", "metadata": {"name": "reader"},
               "rules": [{"apiGroups": ["work.open-cluster-management.io"], "resources": ["*"],
                          "verbs": ["get", "list"]}]}),
        json!({"apiVersion": format!("{rbac}/v1"), "kind": "ClusterRoleBinding", "metadata": {"name": "reader"},
               "roleRef": {"apiGroup": rbac, "kind": "ClusterRole", "name": "reader"},
               "subjects": [{"kind": "ServiceAccount", "name": "reader", "namespace": NAMESPACE}]}),
        ocm("cluster/v1beta2", "ManagedClusterSet", json!({"name": "all"}), json!({})),
        ocm("cluster/v1beta2", "ManagedClusterSetBinding", named("all"), json!({"clusterSet": "all"})),
        // The clusters have no agents, so they are tainted.
        ocm("cluster/v1beta1", "Placement", named("all"), json!({"tolerations": [{"operator": "Exists"}]})),
    ];
    for name in (0..CLUSTERS).map(cluster) {
        let metadata =
            json!({"name": name, "labels": {"cluster.open-cluster-management.io/clusterset": "all"}});
        objects.push(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}));
        objects.push(ocm("cluster/v1", "ManagedCluster", metadata, json!({"hubAcceptsClient": true})));
    }
    for name in (0..ROLLOUTS).map(|number| format!("app{number}")) {
        let manifest = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": named(&name)});
        let spec = json!({"placementRefs": [{"name": "all"}],
                          "manifestWorkTemplate": {"workload": {"manifests": [manifest]}}});
        objects.push(ocm("work/v1alpha1", "ManifestWorkReplicaSet", named(&name), spec));
    }
    objects
}
