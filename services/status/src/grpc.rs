//! `StatusService`: checks the request and the caller's permissions, and then answers from `query`.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kube::{Api, ResourceExt};
use parking_lot::Mutex;
use tonic::{Code, Request, Response, Status};
use windrose_api::work::{ManifestWork, ManifestWorkReplicaSet};
use windrose_controller::Key;
use windrose_grpc_server::{
    ApplyResult, Caller, Callers, Permission, ResourceChange, ResponseStream, RpcResult, SharedReads,
    convert, errors, paging,
};
use windrose_proto::v1::status_service_server::StatusService;
use windrose_proto::v1::watch_works_response::Change;
use windrose_proto::v1::{self, RolloutStatus, Scope};
use windrose_work_store::{StoreError, WorkStore};

use crate::cache::Cache;
use crate::notifier::Topic;
use crate::query::{self, StatusRow, WorkFeedback};
use crate::works::{self, WORKS};

/// How long a call may wait for the watch to bring a rollout that the API server already has.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(10);

/// The handlers of `StatusService`.
pub(crate) struct StatusHandler {
    pub callers: Callers,
    pub cache: Arc<Mutex<Cache>>,
    /// Has the service's own permissions, so it is used only for a caller who has been authorized.
    pub client: kube::Client,
    pub store: WorkStore,
    /// Live reads of the uid and generation of replica sets. Concurrent calls share one read.
    pub live_reads: SharedReads<Key, (Option<String>, Option<i64>)>,
}

impl StatusHandler {
    /// Authorizes the caller, and waits until the cache is as new as the API server, so that whoever has just applied
    /// a rollout never gets the status of the previous generation.
    async fn find_rollout(
        &self,
        caller: &Caller,
        namespace: &str,
        name: &str,
    ) -> Result<(Key, Permission), Status> {
        errors::require("namespace", namespace)?;
        errors::require("name", name)?;
        let permission = Permission::to::<ManifestWorkReplicaSet>("get", namespace).named(name);
        caller.require_and_wait_ready(&permission).await?;
        let key = Key::new(namespace, name);
        let mut changed = self.cache.lock().notifier.subscribe(Topic::Rollout(key.clone()));
        let read = || async {
            let api = Api::<ManifestWorkReplicaSet>::namespaced(self.client.clone(), namespace);
            let live = api.get_metadata(name).await.map_err(errors::from_kubernetes)?;
            Ok((live.uid(), live.metadata.generation))
        };
        let catch_up = async {
            loop {
                let (live_uid, live_generation) =
                    self.live_reads.get(key.clone(), Duration::ZERO, read).await?;
                let known = self
                    .cache
                    .lock()
                    .replica_sets
                    .get(&key)
                    .map(|replica_set| (Some(replica_set.uid.clone()), Some(replica_set.generation)));
                if known.is_some_and(|(uid, generation)| uid == live_uid && generation >= live_generation) {
                    return Ok((key.clone(), permission));
                }
                // The sender lives as long as this receiver does.
                let _ = changed.changed().await;
            }
        };
        tokio::time::timeout(CATCH_UP_TIMEOUT, catch_up).await.unwrap_or_else(|_| {
            Err(Status::unavailable(format!("the status service has not been able to read the latest {key}")))
        })
    }

    /// Finds a work that need not be a ManifestWork. The caller must have been authorized to get it.
    async fn stored_work(&self, key: &Key) -> Result<Option<v1::Work>, Status> {
        let delivery = self.cache.lock().works.get(key).map(|entry| entry.report.work.delivery);
        let Some(delivery) = delivery else { return Ok(None) };
        match self.store.get(key, delivery).await {
            Ok(found) => Ok(found.map(|work| WORKS.message(work, v1::View::Full))),
            Err(StoreError::NoSpec(why)) => Err(Status::failed_precondition(why)),
            Err(error) => Err(Status::unavailable(error.to_string())),
        }
    }

    /// Streams the response that `respond` builds from the cache, and builds it again whenever the topic changes.
    async fn stream_responses<M: Clone + PartialEq + Send + 'static>(
        &self,
        caller: Caller,
        permission: Permission,
        topic: Topic,
        respond: impl Fn(&Cache) -> Result<M, Status> + Send + 'static,
    ) -> RpcResult<ResponseStream<M>> {
        let cache = self.cache.clone();
        let changed = self.cache.lock().notifier.subscribe(topic);
        caller.stream_changes(permission, changed, move || respond(&cache.lock())).await.map(Response::new)
    }
}

fn with_rollout<M>(
    cache: &Cache,
    key: &Key,
    states: &[i32],
    respond: impl FnOnce(RolloutStatus, Vec<StatusRow<'_>>) -> Result<M, Status>,
) -> Result<M, Status> {
    let replica_set = cache
        .replica_sets
        .get(key)
        .ok_or_else(|| Status::not_found(format!("the rollout {key} has been deleted")))?;
    let targets = cache.selections.targets(&key.namespace, replica_set);
    let (status, mut rows) = query::rollout(cache, key, replica_set, &targets, Timestamp::now());
    rows.retain(|row| row.is_in(states));
    respond(status, rows)
}

fn cluster_rows<'a>(cache: &'a Cache, cluster: &'a str, states: &[i32]) -> Vec<StatusRow<'a>> {
    query::on_cluster(cache, cluster, Timestamp::now()).filter(|row| row.is_in(states)).collect()
}

fn cluster_permission(cluster: &str) -> Result<Permission, Status> {
    errors::require("cluster", cluster).map(|()| Permission::to::<ManifestWork>("list", cluster))
}

fn validate_scope(scope: Option<Scope>) -> Result<Scope, Status> {
    match scope.unwrap_or_default() {
        scope if scope.namespace.is_empty() && !scope.rollout.is_empty() => {
            Err(errors::invalid("scope.namespace", "must be given with scope.rollout"))
        }
        scope => Ok(scope),
    }
}

fn failure_permission(scope: &Scope) -> Permission {
    match scope.namespace.as_str() {
        "" => Permission::to::<ManifestWork>("list", &scope.cluster),
        namespace => Permission::to::<ManifestWorkReplicaSet>("list", namespace),
    }
}

/// Feedback can copy any field of an object, so permission to read a rollout is not enough.
fn feedback_permission(name: &str, scope: &Scope) -> Result<Permission, Status> {
    errors::require("name", name).map(|()| Permission::to::<ManifestWork>("list", &scope.cluster))
}

#[tonic::async_trait]
impl StatusService for StatusHandler {
    async fn get_rollout_status(
        &self,
        request: Request<v1::GetRolloutStatusRequest>,
    ) -> RpcResult<v1::GetRolloutStatusResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        let (key, _) = self.find_rollout(&caller, &request.namespace, &request.name).await?;
        with_rollout(&self.cache.lock(), &key, &request.states, |status, rows| {
            let (rows, next_page_token) =
                paging::page(rows, |row| row.cluster.to_owned(), request.page_size, &request.page_token)?;
            let clusters = rows.into_iter().map(StatusRow::to_message).collect();
            Ok(Response::new(v1::GetRolloutStatusResponse {
                status: Some(status),
                clusters,
                next_page_token,
            }))
        })
    }

    type WatchRolloutStatusStream = ResponseStream<v1::WatchRolloutStatusResponse>;

    async fn watch_rollout_status(
        &self,
        request: Request<v1::WatchRolloutStatusRequest>,
    ) -> RpcResult<Self::WatchRolloutStatusStream> {
        let (caller, request) = self.callers.authenticate(request).await?;
        let limit = paging::size("limit", request.limit)?;
        let (key, permission) = self.find_rollout(&caller, &request.namespace, &request.name).await?;
        self.stream_responses(caller, permission, Topic::Rollout(key.clone()), move |cache| {
            with_rollout(cache, &key, &request.states, |status, rows| {
                Ok(v1::WatchRolloutStatusResponse {
                    status: Some(status),
                    clusters: query::most_urgent(rows, limit),
                })
            })
        })
        .await
    }

    async fn get_cluster_status(
        &self,
        request: Request<v1::GetClusterStatusRequest>,
    ) -> RpcResult<v1::GetClusterStatusResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        caller.require_and_wait_ready(&cluster_permission(&request.cluster)?).await?;
        let cache = self.cache.lock();
        let rows = cluster_rows(&cache, &request.cluster, &request.states);
        let total_size = convert::count(rows.len());
        let (rows, next_page_token) =
            paging::page(rows, |row| row.work.to_owned(), request.page_size, &request.page_token)?;
        let works = rows.into_iter().map(StatusRow::to_message).collect();
        Ok(Response::new(v1::GetClusterStatusResponse { works, total_size, next_page_token }))
    }

    type WatchClusterStatusStream = ResponseStream<v1::WatchClusterStatusResponse>;

    async fn watch_cluster_status(
        &self,
        request: Request<v1::WatchClusterStatusRequest>,
    ) -> RpcResult<Self::WatchClusterStatusStream> {
        let (caller, request) = self.callers.authenticate(request).await?;
        let permission = cluster_permission(&request.cluster)?;
        let limit = paging::size("limit", request.limit)?;
        self.stream_responses(
            caller,
            permission,
            Topic::Cluster(request.cluster.as_str().into()),
            move |cache| {
                let rows = cluster_rows(cache, &request.cluster, &request.states);
                let total_size = convert::count(rows.len());
                Ok(v1::WatchClusterStatusResponse { works: query::most_urgent(rows, limit), total_size })
            },
        )
        .await
    }

    async fn list_failures(
        &self,
        request: Request<v1::ListFailuresRequest>,
    ) -> RpcResult<v1::ListFailuresResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        let scope = validate_scope(request.scope)?;
        caller.require_and_wait_ready(&failure_permission(&scope)).await?;
        let all = query::failures(&self.cache.lock(), &scope, Timestamp::now());
        let total_size = convert::count(all.len());
        let (failures, next_page_token) =
            paging::page(all, query::failure_order, request.page_size, &request.page_token)?;
        Ok(Response::new(v1::ListFailuresResponse { failures, total_size, next_page_token }))
    }

    type WatchFailuresStream = ResponseStream<v1::WatchFailuresResponse>;

    async fn watch_failures(
        &self,
        request: Request<v1::WatchFailuresRequest>,
    ) -> RpcResult<Self::WatchFailuresStream> {
        let (caller, request) = self.callers.authenticate(request).await?;
        let scope = validate_scope(request.scope)?;
        let limit = paging::size("limit", request.limit)?;
        self.stream_responses(caller, failure_permission(&scope), Topic::Failures, move |cache| {
            let mut failures = query::failures(cache, &scope, Timestamp::now());
            let total_size = convert::count(failures.len());
            failures.truncate(limit.into());
            Ok(v1::WatchFailuresResponse { failures, total_size })
        })
        .await
    }

    async fn get_feedback(
        &self,
        request: Request<v1::GetFeedbackRequest>,
    ) -> RpcResult<v1::GetFeedbackResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        let scope = validate_scope(request.scope)?;
        caller.require_and_wait_ready(&feedback_permission(&request.name, &scope)?).await?;
        let cache = self.cache.lock();
        let (summary, all) = query::feedback(&cache, &scope, &request.name);
        let (page, next_page_token) =
            paging::page(all, WorkFeedback::position, request.page_size, &request.page_token)?;
        let readings = page.iter().map(WorkFeedback::to_message).collect();
        Ok(Response::new(v1::GetFeedbackResponse { summary: Some(summary), readings, next_page_token }))
    }

    type WatchFeedbackStream = ResponseStream<v1::WatchFeedbackResponse>;

    async fn watch_feedback(
        &self,
        request: Request<v1::WatchFeedbackRequest>,
    ) -> RpcResult<Self::WatchFeedbackStream> {
        let (caller, request) = self.callers.authenticate(request).await?;
        let scope = validate_scope(request.scope)?;
        let limit = paging::size("limit", request.limit)?;
        self.stream_responses(
            caller,
            feedback_permission(&request.name, &scope)?,
            Topic::Feedback,
            move |cache| {
                let (summary, all) = query::feedback(cache, &scope, &request.name);
                let readings = all.iter().take(limit.into()).map(WorkFeedback::to_message).collect();
                Ok(v1::WatchFeedbackResponse { summary: Some(summary), readings })
            },
        )
        .await
    }

    async fn apply_work(&self, request: Request<v1::ApplyWorkRequest>) -> RpcResult<v1::ApplyWorkResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        works::require_cluster(&request.document, &request.cluster)?;
        let ApplyResult { resource, action, trace_id } = WORKS
            .apply(&caller, &request.document, &request.cluster, request.validate_only, works::validate)
            .await?;
        Ok(Response::new(v1::ApplyWorkResponse { work: Some(resource), action: action.into(), trace_id }))
    }

    async fn get_work(&self, request: Request<v1::GetWorkRequest>) -> RpcResult<v1::GetWorkResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        errors::require("cluster", &request.cluster)?;
        let work = match WORKS.get(&caller, &request.cluster, &request.name).await {
            // Only a caller who may read the work is told that it is not there.
            Err(absent) if absent.code() == Code::NotFound => {
                self.stored_work(&Key::new(request.cluster, request.name)).await?.ok_or(absent)
            }
            outcome => outcome,
        };
        Ok(Response::new(v1::GetWorkResponse { work: Some(work?) }))
    }

    async fn list_works(&self, request: Request<v1::ListWorksRequest>) -> RpcResult<v1::ListWorksResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        let (works, next_page_token) = WORKS
            .list(
                &caller,
                &request.cluster,
                &request.label_selector,
                request.view(),
                request.page_size,
                &request.page_token,
            )
            .await?;
        Ok(Response::new(v1::ListWorksResponse { works, next_page_token }))
    }

    async fn delete_work(
        &self,
        request: Request<v1::DeleteWorkRequest>,
    ) -> RpcResult<v1::DeleteWorkResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        errors::require("cluster", &request.cluster)?;
        WORKS.delete(&caller, &request.cluster, &request.name, request.validate_only).await?;
        Ok(Response::new(v1::DeleteWorkResponse {}))
    }

    type WatchWorksStream = ResponseStream<v1::WatchWorksResponse>;

    async fn watch_works(
        &self,
        request: Request<v1::WatchWorksRequest>,
    ) -> RpcResult<Self::WatchWorksStream> {
        let (caller, request) = self.callers.authenticate(request).await?;
        let to_response = |change| v1::WatchWorksResponse {
            change: Some(match change {
                ResourceChange::Exists(work) => Change::Work(work),
                ResourceChange::Deleted(name) => Change::Deleted(name),
                ResourceChange::Synced => Change::Synced(true),
            }),
        };
        WORKS
            .watch(caller, &request.cluster, &request.label_selector, request.view(), to_response)
            .await
            .map(Response::new)
    }
}
