//! The gRPC service `RolloutService`.

mod bundles;
mod control;
mod delete;
mod diff;
mod edit;
mod preview;
mod removal;
mod revisions;
mod source;
mod validate;

use std::sync::Arc;

use kube::ResourceExt;
use parking_lot::Mutex;
use serde_json::Value;
use tonic::{Request, Response};
use windrose_api::work::{
    Executor, ManifestWorkReplicaSet, PlacementRef, ReplicaSetStatus, ReplicaSetSummary,
};
use windrose_controller::{Key, Objects};
use windrose_deploy::{FleetView, check_grant};
use windrose_grpc_server::{
    ApplyResult, Callers, ResourceChange, Resources, ResponseStream, RpcResult, StoredResource, convert,
};
use windrose_hub_cache::{BundleStore, RevisionArchive};
use windrose_proto::v1::rollout_service_server::RolloutService;
use windrose_proto::v1::watch_rollouts_response::Change;
use windrose_proto::v1::{
    self, ApplyRolloutRequest, ApplyRolloutResponse, DeleteRolloutRequest, DeleteRolloutResponse,
    GetRolloutRequest, GetRolloutResponse, ListRolloutsRequest, ListRolloutsResponse, Rollout,
    RolloutSummary, WatchRolloutsRequest, WatchRolloutsResponse,
};
use windrose_work_store::WorkStore;

use self::validate::{refuse_cycle, validate};
use crate::cache::Cache;
use crate::secrets::SecretCache;

const ROLLOUTS: Resources<ManifestWorkReplicaSet, Rollout> = Resources::new(to_message);

/// Implements `RolloutService`. Previews read the controller's cache, and writes use the caller's permissions.
pub(crate) struct RolloutApi {
    pub callers: Callers,
    pub cache: Arc<Mutex<Cache>>,
    // These have the service's own permissions, so they are used only for a caller who has been authorized.
    pub works: WorkStore,
    pub archive: RevisionArchive,
    pub bundles: BundleStore,
    pub secrets: SecretCache,
    pub replica_sets: Objects,
}

#[tonic::async_trait]
impl RolloutService for RolloutApi {
    async fn apply_rollout(&self, request: Request<ApplyRolloutRequest>) -> RpcResult<ApplyRolloutResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        let replica_set =
            Resources::<ManifestWorkReplicaSet, Rollout>::read(&request.document, &request.namespace)?;
        refuse_cycle(&caller, &Key::of(&replica_set.metadata), &replica_set.data["spec"]).await?;
        let namespace = replica_set.namespace().unwrap_or_default();
        let contents = self.bundle_of(&caller, &replica_set).await?;
        let check = |replica_set: &Value| {
            validate(replica_set, contents.as_ref())?;
            let spec = &replica_set["spec"];
            let template = &spec["manifestWorkTemplate"];
            let lists = [&template["workload"]["manifests"], &template["lifecycle"]["hooks"]];
            let manifests = lists.into_iter().filter_map(Value::as_array).flatten();
            self.team_grant(&namespace, spec)
                .map_or(Ok(()), |grant| check_grant(&namespace, &grant, spec, manifests))
        };
        let ApplyResult { resource, action, trace_id } =
            ROLLOUTS.apply_object(&caller, replica_set, request.validate_only, check).await?;
        Ok(Response::new(ApplyRolloutResponse { rollout: Some(resource), action: action.into(), trace_id }))
    }

    async fn get_rollout(&self, request: Request<GetRolloutRequest>) -> RpcResult<GetRolloutResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        Ok(Response::new(GetRolloutResponse {
            rollout: Some(ROLLOUTS.get(&caller, &request.namespace, &request.name).await?),
        }))
    }

    async fn list_rollouts(&self, request: Request<ListRolloutsRequest>) -> RpcResult<ListRolloutsResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        let (rollouts, next_page_token) = ROLLOUTS
            .list(
                &caller,
                &request.namespace,
                &request.label_selector,
                request.view(),
                request.page_size,
                &request.page_token,
            )
            .await?;
        Ok(Response::new(ListRolloutsResponse { rollouts, next_page_token }))
    }

    async fn delete_rollout(
        &self,
        request: Request<DeleteRolloutRequest>,
    ) -> RpcResult<DeleteRolloutResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        self.delete(&caller, &request).await.map(Response::new)
    }

    async fn deploy(&self, request: Request<v1::DeployRequest>) -> RpcResult<v1::DeployResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        windrose_deploy::deploy(&caller, self, &self.bundles, request, validate)
            .await
            .map(|app| Response::new(app.response))
    }

    async fn list_rollout_revisions(
        &self,
        request: Request<v1::ListRolloutRevisionsRequest>,
    ) -> RpcResult<v1::ListRolloutRevisionsResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        control::history(&caller, request).await.map(Response::new)
    }

    async fn undo_rollout(
        &self,
        request: Request<v1::UndoRolloutRequest>,
    ) -> RpcResult<v1::UndoRolloutResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        control::undo(&caller, self, request).await.map(Response::new)
    }

    async fn pause_rollout(
        &self,
        request: Request<v1::PauseRolloutRequest>,
    ) -> RpcResult<v1::PauseRolloutResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        control::pause(&caller, request).await.map(Response::new)
    }

    async fn resume_rollout(
        &self,
        request: Request<v1::ResumeRolloutRequest>,
    ) -> RpcResult<v1::ResumeRolloutResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        control::resume(&caller, request).await.map(Response::new)
    }

    async fn abort_rollout(
        &self,
        request: Request<v1::AbortRolloutRequest>,
    ) -> RpcResult<v1::AbortRolloutResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        control::abort(&caller, self, request).await.map(Response::new)
    }

    async fn approve_rollout(
        &self,
        request: Request<v1::ApproveRolloutRequest>,
    ) -> RpcResult<v1::ApproveRolloutResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        control::approve(&caller, request).await.map(Response::new)
    }

    async fn confirm_removal(
        &self,
        request: Request<v1::ConfirmRemovalRequest>,
    ) -> RpcResult<v1::ConfirmRemovalResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        self.confirm(&caller, request).await.map(Response::new)
    }

    async fn explain_removals(
        &self,
        request: Request<v1::ExplainRemovalsRequest>,
    ) -> RpcResult<v1::ExplainRemovalsResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        self.removals_after(&caller, &request.changes).await.map(Response::new)
    }

    async fn render_rollout(
        &self,
        request: Request<v1::RenderRolloutRequest>,
    ) -> RpcResult<v1::RenderRolloutResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        self.render(&caller, request).await.map(Response::new)
    }

    async fn diff_rollout(
        &self,
        request: Request<v1::DiffRolloutRequest>,
    ) -> RpcResult<v1::DiffRolloutResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        self.diff(&caller, request).await.map(Response::new)
    }

    async fn diff_rollout_revisions(
        &self,
        request: Request<v1::DiffRolloutRevisionsRequest>,
    ) -> RpcResult<v1::DiffRolloutRevisionsResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        self.diff_revisions(&caller, &request).await.map(Response::new)
    }

    type WatchRolloutsStream = ResponseStream<WatchRolloutsResponse>;

    async fn watch_rollouts(
        &self,
        request: Request<WatchRolloutsRequest>,
    ) -> RpcResult<Self::WatchRolloutsStream> {
        let (caller, request) = self.callers.authenticate(request).await?;
        let to_response = |change| WatchRolloutsResponse {
            change: Some(match change {
                ResourceChange::Exists(rollout) => Change::Rollout(rollout),
                ResourceChange::Deleted(name) => Change::Deleted(name),
                ResourceChange::Synced => Change::Synced(true),
            }),
        };
        ROLLOUTS
            .watch(caller, &request.namespace, &request.label_selector, request.view(), to_response)
            .await
            .map(Response::new)
    }
}

fn to_message(stored: StoredResource) -> Rollout {
    let status: ReplicaSetStatus = stored.field("/status");
    let ReplicaSetSummary { desired_total, total, updated, applied, available, progressing, degraded } =
        status.summary.unwrap_or_default();
    let executor: Option<Executor> = stored.field("/spec/manifestWorkTemplate/executor");
    Rollout {
        source: source::to_message(&stored, status.source.as_ref()),
        conditions: convert::conditions(&status.conditions),
        placements: stored
            .field::<Vec<PlacementRef>>("/spec/placementRefs")
            .into_iter()
            .map(|reference| reference.name)
            .collect(),
        summary: Some(RolloutSummary {
            desired_total,
            total,
            updated,
            applied,
            available,
            progressing,
            degraded,
        }),
        executor: executor
            .as_ref()
            .and_then(Executor::account)
            .map(|account| format!("{}/{}", account.namespace, account.name))
            .unwrap_or_default(),
        paused: stored.field("/spec/paused"),
        awaited_approvals: awaited_approvals(&status),
        current_revision: status.current_revision.unwrap_or_default(),
        update_revision: status.update_revision.unwrap_or_default(),
        metadata: stored.metadata,
        document: stored.document,
    }
}

/// The names of the rollout gates that wait for an approval, including the gate of a blocked removal.
fn awaited_approvals(status: &ReplicaSetStatus) -> Vec<String> {
    let gates = status.gates.iter().filter(|gate| gate.awaits_approval).map(|gate| gate.name.clone());
    gates.chain(status.removal.as_ref().and_then(|removal| removal.gate.clone())).collect()
}
