//! `PlacementService`.

use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::Semaphore;
use tonic::{Request, Response, Status};
use windrose_api::cluster::{self as api, DecisionGroupStatus, ManagedCluster};
use windrose_controller::{Key, Objects};
use windrose_grpc_server::{
    ApplyResult, Caller, Callers, Permission, ResourceChange, Resources, ResponseStream, RpcResult,
    StoredResource, convert, errors, paging,
};
use windrose_proto::v1::explain_placement_request::Placement as RequestedPlacement;
use windrose_proto::v1::placement_service_server::PlacementService;
use windrose_proto::v1::watch_placements_response::Change;
use windrose_proto::v1::{
    ApplyPlacementRequest, ApplyPlacementResponse, DecisionGroup, DeletePlacementRequest,
    DeletePlacementResponse, ExplainClusterChangeRequest, ExplainClusterChangeResponse,
    ExplainPlacementRequest, ExplainPlacementResponse, GetPlacementRequest, GetPlacementResponse,
    ListPlacementsRequest, ListPlacementsResponse, Placement, WatchPlacementsRequest,
    WatchPlacementsResponse,
};

use crate::cache::Cache;
use crate::cached_placement::RawPlacement;
use crate::cluster::Cluster;
use crate::explain::{ExplainQuery, explain, selection_change};
use crate::policy::SchedulingPolicy;

const PLACEMENTS: Resources<api::Placement, Placement> = Resources::new(to_message);
/// An explanation can keep a thread busy for seconds. Further ones wait for a permit.
const MAX_EXPLAINING: usize = 2;
const MAX_DOCUMENT_BYTES: usize = 1 << 20;

/// The handlers of `PlacementService`.
pub(crate) struct PlacementApi {
    callers: Callers,
    cache: Arc<Mutex<Cache>>,
    explaining: Arc<Semaphore>,
}

#[tonic::async_trait]
impl PlacementService for PlacementApi {
    async fn apply_placement(
        &self,
        request: Request<ApplyPlacementRequest>,
    ) -> RpcResult<ApplyPlacementResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        let ApplyResult { resource, action, trace_id } = PLACEMENTS
            .apply(&caller, &request.document, &request.namespace, request.validate_only, validate)
            .await?;
        Ok(Response::new(ApplyPlacementResponse {
            placement: Some(resource),
            action: action.into(),
            trace_id,
        }))
    }

    async fn get_placement(&self, request: Request<GetPlacementRequest>) -> RpcResult<GetPlacementResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        let placement = PLACEMENTS.get(&caller, &request.namespace, &request.name).await?;
        Ok(Response::new(GetPlacementResponse { placement: Some(placement) }))
    }

    async fn list_placements(
        &self,
        request: Request<ListPlacementsRequest>,
    ) -> RpcResult<ListPlacementsResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        let (placements, next_page_token) = PLACEMENTS
            .list(
                &caller,
                &request.namespace,
                &request.label_selector,
                request.view(),
                request.page_size,
                &request.page_token,
            )
            .await?;
        Ok(Response::new(ListPlacementsResponse { placements, next_page_token }))
    }

    async fn delete_placement(
        &self,
        request: Request<DeletePlacementRequest>,
    ) -> RpcResult<DeletePlacementResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        PLACEMENTS.delete(&caller, &request.namespace, &request.name, request.validate_only).await?;
        Ok(Response::new(DeletePlacementResponse {}))
    }

    type WatchPlacementsStream = ResponseStream<WatchPlacementsResponse>;

    async fn watch_placements(
        &self,
        request: Request<WatchPlacementsRequest>,
    ) -> RpcResult<Self::WatchPlacementsStream> {
        let (caller, request) = self.callers.authenticate(request).await?;
        let to_response = |change| WatchPlacementsResponse {
            change: Some(match change {
                ResourceChange::Exists(placement) => Change::Placement(placement),
                ResourceChange::Deleted(name) => Change::Deleted(name),
                ResourceChange::Synced => Change::Synced(true),
            }),
        };
        PLACEMENTS
            .watch(caller, &request.namespace, &request.label_selector, request.view(), to_response)
            .await
            .map(Response::new)
    }

    async fn explain_placement(
        &self,
        request: Request<ExplainPlacementRequest>,
    ) -> RpcResult<ExplainPlacementResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        paging::size("page_size", request.page_size)?;
        let placement = look_up(&caller, &request.namespace, request.placement).await?;
        let key = Key::of(&placement.metadata);
        caller
            .require_and_wait_ready(&Permission::to::<api::Placement>("get", &key.namespace).named(&key.name))
            .await?;
        let sees_all = caller.is_allowed(&Permission::to::<ManagedCluster>("list", "")).await?;
        let query = ExplainQuery {
            cluster: request.cluster,
            sees_all,
            page_size: request.page_size,
            page_token: request.page_token,
        };

        self.explain(move |cache| explain(cache, placement, &query, Timestamp::now()))
            .await?
            .map(Response::new)
    }

    async fn explain_cluster_change(
        &self,
        request: Request<ExplainClusterChangeRequest>,
    ) -> RpcResult<ExplainClusterChangeResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        check_size(&request.document)?;
        let cluster = Cluster::try_from(windrose_grpc_server::parse_single_document(&request.document)?)
            .map_err(|error| errors::invalid("document", error.to_string()))?;
        errors::require("metadata.name", &cluster.name)?;
        caller
            .require_and_wait_ready(&Permission::to::<ManagedCluster>("get", "").named(&cluster.name))
            .await?;
        let placements = Objects::of::<api::Placement>(caller.client()).list::<RawPlacement>("", "").await;
        let placements = placements.map_err(errors::from_kubernetes)?;
        let changes = self.explain(move |cache| {
            let change = |placement| selection_change(cache, placement, &cluster, Timestamp::now());
            placements.into_iter().filter_map(change).collect()
        });
        Ok(Response::new(ExplainClusterChangeResponse { changes: changes.await? }))
    }
}

impl PlacementApi {
    pub(crate) fn new(callers: Callers, cache: Arc<Mutex<Cache>>) -> Self {
        Self { callers, cache, explaining: Arc::new(Semaphore::new(MAX_EXPLAINING)) }
    }

    /// Runs an explanation on another thread, once a permit is free.
    async fn explain<T: Send + 'static>(
        &self,
        explanation: impl FnOnce(&Mutex<Cache>) -> T + Send + 'static,
    ) -> Result<T, Status> {
        let cache = self.cache.clone();
        let permit = self.explaining.clone().acquire_owned().await;
        let answer = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            explanation(&cache)
        });
        answer.await.map_err(|error| Status::internal(error.to_string()))
    }
}

fn check_size(document: &str) -> Result<(), Status> {
    match document.len() > MAX_DOCUMENT_BYTES {
        true => Err(errors::invalid("document", "is larger than 1 MiB")),
        false => Ok(()),
    }
}

/// The placement as it is stored or, for a document, as applying that would store it.
async fn look_up(
    caller: &Caller,
    namespace: &str,
    requested: Option<RequestedPlacement>,
) -> Result<RawPlacement, Status> {
    let placement = match requested {
        Some(RequestedPlacement::Name(name)) => PLACEMENTS.get(caller, namespace, &name).await?,
        Some(RequestedPlacement::Document(document)) => {
            check_size(&document)?;
            PLACEMENTS.apply(caller, &document, namespace, true, |_| Ok(())).await?.resource
        }
        None => return Err(errors::invalid("name", "give the name of a placement, or a document")),
    };
    serde_json::from_str(&placement.document).map_err(|error| Status::internal(error.to_string()))
}

fn to_message(stored: StoredResource) -> Placement {
    let group = |group: DecisionGroupStatus| DecisionGroup {
        index: group.decision_group_index.unwrap_or_default(),
        name: group.decision_group_name.unwrap_or_default(),
        cluster_count: group.cluster_count,
    };
    Placement {
        conditions: convert::conditions(&stored.field("/status/conditions")),
        selected_cluster_count: stored.field("/status/numberOfSelectedClusters"),
        groups: stored.field::<Vec<_>>("/status/decisionGroups").into_iter().map(group).collect(),
        metadata: stored.metadata,
        document: stored.document,
    }
}

/// Refuses at once what would otherwise be stored and then reported as misconfigured.
fn validate(placement: &Value) -> Result<(), Status> {
    SchedulingPolicy::compile(&placement["spec"])
        .map(drop)
        .map_err(|invalid| errors::invalid(&invalid.field, invalid.problem))
}
