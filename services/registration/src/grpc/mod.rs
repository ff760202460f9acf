//! `ClusterService`. Every request to the API server uses the caller's token, except those for join tokens and for
//! directly delivered works.

mod acceptance;
mod describe;
mod documents;
mod edit;
mod join_tokens;
mod orphans;
mod remove;

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use kube::api::{DynamicObject, Patch, PatchParams};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tonic::{Code, Request, Response, Status};
use tracing::Span;
use windrose_api::cluster::ManagedCluster;
use windrose_grpc_server::{Caller, Callers, ResourceChange, Resources, ResponseStream, RpcResult, errors};
use windrose_hub_cache::BundleStore;
use windrose_proto::v1::cluster_service_server::ClusterService;
use windrose_proto::v1::watch_clusters_response::Change;
use windrose_proto::v1::{self, View};
use windrose_telemetry::TraceParent;
use windrose_work_store::WorkStore;

use self::describe::StoredCluster;
pub(crate) use self::join_tokens::JoinTokenHandler;
use crate::cache::Cache;
use crate::spans;

type ClusterResources = Resources<ManagedCluster, StoredCluster>;
const CLUSTERS: ClusterResources = Resources::new(StoredCluster::new);
/// How many times an update is tried while it conflicts with other writers.
const ATTEMPTS: usize = 8;

/// Serves `ClusterService`.
pub(crate) struct RegistrationApi {
    pub callers: Callers,
    pub cache: Arc<Mutex<Cache>>,
    pub join_tokens: JoinTokenHandler,
    pub works: WorkStore,
    pub bundles: BundleStore,
}

async fn read(caller: &Caller, name: &str) -> Result<StoredCluster, Status> {
    errors::require("name", name)?;
    let object = ClusterResources::api(caller, "").get(name).await.map_err(errors::from_kubernetes)?;
    Ok(CLUSTERS.message(object, View::Full))
}

/// Reads the cluster, and sends the merge patch that `change` returns for it, with the resource version as a
/// precondition. Retries on a conflict.
async fn update(
    caller: &Caller,
    name: &str,
    dry_run: bool,
    change: impl Fn(&ManagedCluster) -> Result<Value, Status>,
) -> Result<StoredCluster, Status> {
    let mut outcome = Err(Status::aborted("no attempt was made"));
    for _ in 0..ATTEMPTS {
        let current = read(caller, name).await?;
        let mut patch = change(&current.object)?;
        if let Some(trace) = TraceParent::of(&Span::current()) {
            spans::add_trace_annotation(&mut patch, &current.object, trace);
        }
        patch["metadata"]["resourceVersion"] = json!(current.object.metadata.resource_version);
        let params = PatchParams { dry_run, ..PatchParams::default() }.validation_strict();
        let patched = ClusterResources::api(caller, "").patch(name, &params, &Patch::Merge(patch)).await;
        outcome = patched.map_err(errors::from_kubernetes);
        if !outcome.as_ref().is_err_and(|refusal| refusal.code() == Code::Aborted) {
            break;
        }
    }
    outcome.map(|object: DynamicObject| CLUSTERS.message(object, View::Full))
}

impl RegistrationApi {
    fn message(&self, cluster: StoredCluster) -> Option<v1::Cluster> {
        Some(cluster.into_message(&self.cache.lock(), Timestamp::now()))
    }
}

#[tonic::async_trait]
impl ClusterService for RegistrationApi {
    async fn get_cluster(
        &self,
        request: Request<v1::GetClusterRequest>,
    ) -> RpcResult<v1::GetClusterResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        Ok(Response::new(v1::GetClusterResponse {
            cluster: self.message(read(&caller, &request.name).await?),
        }))
    }

    async fn list_clusters(
        &self,
        request: Request<v1::ListClustersRequest>,
    ) -> RpcResult<v1::ListClustersResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        let (page, next_page_token) = CLUSTERS
            .list(
                &caller,
                "",
                &request.label_selector,
                request.view(),
                request.page_size,
                &request.page_token,
            )
            .await?;
        let clusters = page.into_iter().filter_map(|cluster| self.message(cluster)).collect();
        Ok(Response::new(v1::ListClustersResponse { clusters, next_page_token }))
    }

    type WatchClustersStream = ResponseStream<v1::WatchClustersResponse>;

    async fn watch_clusters(
        &self,
        request: Request<v1::WatchClustersRequest>,
    ) -> RpcResult<Self::WatchClustersStream> {
        let (caller, request) = self.callers.authenticate(request).await?;
        let changes = CLUSTERS
            .watch(caller, "", &request.label_selector, request.view(), std::convert::identity)
            .await?;
        let cache = self.cache.clone();
        let to_response = move |change: ResourceChange<StoredCluster>| v1::WatchClustersResponse {
            change: Some(match change {
                ResourceChange::Exists(cluster) => {
                    Change::Cluster(cluster.into_message(&cache.lock(), Timestamp::now()))
                }
                ResourceChange::Deleted(name) => Change::Deleted(name),
                ResourceChange::Synced => Change::Synced(true),
            }),
        };
        Ok(Response::new(changes.map_ok(to_response).boxed()))
    }

    async fn create_invitation(
        &self,
        request: Request<v1::CreateInvitationRequest>,
    ) -> RpcResult<v1::CreateInvitationResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        self.join_tokens.create(&caller, request).await.map(Response::new)
    }

    async fn list_invitations(
        &self,
        request: Request<v1::ListInvitationsRequest>,
    ) -> RpcResult<v1::ListInvitationsResponse> {
        let (caller, _) = self.callers.authenticate(request).await?;
        let invitations = self.join_tokens.list(&caller).await?;
        Ok(Response::new(v1::ListInvitationsResponse { invitations }))
    }

    async fn revoke_invitation(
        &self,
        request: Request<v1::RevokeInvitationRequest>,
    ) -> RpcResult<v1::RevokeInvitationResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        self.join_tokens.revoke(&caller, &request.id).await?;
        Ok(Response::new(v1::RevokeInvitationResponse {}))
    }

    async fn accept_cluster(
        &self,
        request: Request<v1::AcceptClusterRequest>,
    ) -> RpcResult<v1::AcceptClusterResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        let (cluster, approved) = acceptance::accept(&caller, &request, &self.join_tokens.namespace).await?;
        Ok(Response::new(v1::AcceptClusterResponse { cluster: self.message(cluster), approved }))
    }

    async fn deny_cluster(
        &self,
        request: Request<v1::DenyClusterRequest>,
    ) -> RpcResult<v1::DenyClusterResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        let (cluster, denied) = acceptance::deny(&caller, &request, &self.join_tokens.namespace).await?;
        Ok(Response::new(v1::DenyClusterResponse { cluster: self.message(cluster), denied }))
    }

    async fn label_cluster(
        &self,
        request: Request<v1::LabelClusterRequest>,
    ) -> RpcResult<v1::LabelClusterResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        let cluster =
            update(&caller, &request.name, request.validate_only, |_| edit::labels(&request)).await?;
        Ok(Response::new(v1::LabelClusterResponse { cluster: self.message(cluster) }))
    }

    async fn taint_cluster(
        &self,
        request: Request<v1::TaintClusterRequest>,
    ) -> RpcResult<v1::TaintClusterResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        let cluster =
            update(&caller, &request.name, request.validate_only, |cluster| edit::taints(&request, cluster))
                .await?;
        Ok(Response::new(v1::TaintClusterResponse { cluster: self.message(cluster) }))
    }

    async fn prune_cluster(
        &self,
        request: Request<v1::PruneClusterRequest>,
    ) -> RpcResult<v1::PruneClusterResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        let cluster = orphans::prune(&caller, &request).await?;
        Ok(Response::new(v1::PruneClusterResponse { cluster: self.message(cluster) }))
    }

    async fn remove_cluster(
        &self,
        request: Request<v1::RemoveClusterRequest>,
    ) -> RpcResult<v1::RemoveClusterResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        let workloads =
            remove::remove(&caller, (&self.works.for_caller(caller.client()), &self.bundles), &request)
                .await?;
        Ok(Response::new(v1::RemoveClusterResponse { workloads }))
    }

    async fn apply_cluster_resource(
        &self,
        request: Request<v1::ApplyClusterResourceRequest>,
    ) -> RpcResult<v1::ApplyClusterResourceResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        documents::apply(&caller, &request).await.map(Response::new)
    }

    async fn delete_cluster_resource(
        &self,
        request: Request<v1::DeleteClusterResourceRequest>,
    ) -> RpcResult<v1::DeleteClusterResourceResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        documents::delete(&caller, &request).await?;
        Ok(Response::new(v1::DeleteClusterResourceResponse {}))
    }
}
