//! The one rollout, as its user sees it through the gateway.

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Certificate, Channel, ClientTlsConfig};
use tonic::{Code, Request};
use windrose_proto::v1::rollout_service_client::RolloutServiceClient;
use windrose_proto::v1::status_service_client::StatusServiceClient;
use windrose_proto::v1::{
    ApplyRolloutRequest, DeleteRolloutRequest, GetRolloutRequest, GetRolloutStatusRequest, RolloutStatus,
    WatchRolloutStatusRequest,
};
use windrose_sandbox::Sandbox;

use crate::setup::{NAMESPACE, PLACEMENT};
use crate::{POLL, TIMEOUT, until};

const NAME: &str = "shop";

pub(crate) struct Rollout {
    rollouts: RolloutServiceClient<Channel>,
    status: StatusServiceClient<Channel>,
    token: AsciiMetadataValue,
    clusters: i32,
}

impl Rollout {
    pub(crate) fn new(sandbox: &Sandbox, clusters: usize) -> Result<Self> {
        let tls =
            ClientTlsConfig::new().ca_certificate(Certificate::from_pem(std::fs::read(sandbox.ca_file())?));
        let endpoint = Channel::from_shared(format!("https://{}", sandbox.gateway_address()))?;
        let channel = endpoint.tls_config(tls)?.connect_lazy();
        Ok(Self {
            rollouts: RolloutServiceClient::new(channel.clone()),
            status: StatusServiceClient::new(channel),
            token: format!("Bearer {}", sandbox.token()).parse()?,
            clusters: clusters.try_into()?,
        })
    }

    /// Returns when the status service counts every cluster as succeeded on this version.
    pub(crate) async fn apply(&self, version: u32) -> Result<()> {
        let request = ApplyRolloutRequest { document: document(version).to_string(), ..Default::default() };
        let applied = self.rollouts.clone().apply_rollout(self.request(request)).await?.into_inner();
        let generation =
            applied.rollout.and_then(|rollout| rollout.metadata).context("no rollout came back")?.generation;
        let succeeded = async {
            loop {
                match self.follow(generation).await {
                    // The status service has not seen the rollout yet.
                    Err(status) if status.code() == Code::NotFound => sleep(POLL).await,
                    ended => return ended,
                }
            }
        };
        Ok(timeout(TIMEOUT, succeeded).await.context("the rollout does not succeed")??)
    }

    async fn follow(&self, generation: i64) -> Result<(), tonic::Status> {
        let namespace = NAMESPACE.to_owned();
        let name = NAME.to_owned();
        let request = WatchRolloutStatusRequest { namespace, name, ..Default::default() };
        let mut responses =
            self.status.clone().watch_rollout_status(self.request(request)).await?.into_inner();
        while let Some(response) = responses.message().await? {
            if response
                .status
                .is_some_and(|status| status.generation == generation && self.is_everywhere(&status))
            {
                return Ok(());
            }
        }
        Err(tonic::Status::aborted("the watch has ended"))
    }

    pub(crate) async fn has_succeeded(&self) -> Result<bool> {
        let namespace = NAMESPACE.to_owned();
        let name = NAME.to_owned();
        let request = GetRolloutStatusRequest { namespace, name, ..Default::default() };
        let response = self.status.clone().get_rollout_status(self.request(request)).await?.into_inner();
        Ok(response.status.is_some_and(|status| self.is_everywhere(&status)))
    }

    /// Returns when the rollout is gone.
    pub(crate) async fn delete(&self) -> Result<()> {
        let namespace = NAMESPACE.to_owned();
        let name = NAME.to_owned();
        let get = GetRolloutRequest { namespace: namespace.clone(), name: name.clone() };
        let delete = DeleteRolloutRequest { namespace, name, ..Default::default() };
        self.rollouts.clone().delete_rollout(self.request(delete)).await?;
        let is_gone = async || match self.rollouts.clone().get_rollout(self.request(get.clone())).await {
            Err(status) if status.code() == Code::NotFound => Ok(true),
            response => Ok(response.map(|_| false)?),
        };
        until("the rollout to go", is_gone).await
    }

    fn is_everywhere(&self, status: &RolloutStatus) -> bool {
        status.succeeded_count == self.clusters
    }

    fn request<M>(&self, message: M) -> Request<M> {
        let mut request = Request::new(message);
        request.metadata_mut().insert("authorization", self.token.clone());
        request
    }
}

/// A Deployment, its Service and its ConfigMap, for all clusters at once.
fn document(version: u32) -> Value {
    let metadata = json!({"name": NAME, "namespace": NAMESPACE});
    let labels = json!({"app": NAME});
    let container = json!({
        "name": NAME, "image": format!("registry.example/shop:{version}"), "ports": [{"containerPort": 8080}],
        "envFrom": [{"configMapRef": {"name": NAME}}], "resources": {"requests": {"cpu": "100m", "memory": "64Mi"}},
    });
    let pod = json!({"metadata": {"labels": labels}, "spec": {"containers": [container]}});
    let manifests = json!([
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"LOG_LEVEL": "info"}},
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata,
         "spec": {"replicas": 2, "selector": {"matchLabels": labels}, "template": pod}},
        {"apiVersion": "v1", "kind": "Service", "metadata": metadata,
         "spec": {"selector": labels, "ports": [{"port": 80, "targetPort": 8080}]}},
    ]);
    json!({
        "apiVersion": "work.open-cluster-management.io/v1alpha1", "kind": "ManifestWorkReplicaSet",
        "metadata": metadata,
        "spec": {"placementRefs": [{"name": PLACEMENT}], "manifestWorkTemplate": {"workload": {"manifests": manifests}}},
    })
}
