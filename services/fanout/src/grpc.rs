//! `RolloutService`.

mod delete;
mod edit;
mod preview;
mod removal;
mod steer;

use std::sync::Arc;

use kube::ResourceExt;
use serde_json::Value;
use tonic::{Request, Response};
use windrose_api::work::{Executor, ManifestWorkReplicaSet, PlacementRef, ReplicaSetStatus, Summary};
use windrose_controller::Key;
use windrose_deploy::Fleet;
use windrose_grpc_server::{Answer, Answers, Applied, Callers, ResourceChange, Resources, Stored, convert};
use windrose_proto::v1::rollout_service_server::RolloutService;
use windrose_proto::v1::watch_rollouts_response::Change;
use windrose_proto::v1::{
    self, ApplyRolloutRequest, ApplyRolloutResponse, DeleteRolloutRequest, DeleteRolloutResponse,
    GetRolloutRequest, GetRolloutResponse, ListRolloutsRequest, ListRolloutsResponse, Rollout,
    RolloutSummary, WatchRolloutsRequest, WatchRolloutsResponse,
};

use crate::reconcile::Reconciler;
use crate::validate::{refuse_cycle, validate};

const ROLLOUTS: Resources<ManifestWorkReplicaSet, Rollout> = Resources::new(to_message);

pub(crate) struct Rollouts {
    pub callers: Callers,
    pub reconciler: Arc<Reconciler>,
}

#[tonic::async_trait]
impl RolloutService for Rollouts {
    async fn apply_rollout(&self, request: Request<ApplyRolloutRequest>) -> Answer<ApplyRolloutResponse> {
        let (caller, it) = self.callers.authenticate(request).await?;
        let set = Resources::<ManifestWorkReplicaSet, Rollout>::read(&it.document, &it.namespace)?;
        refuse_cycle(&caller, &Key::of(&set.metadata), &set.data["spec"]).await?;
        let namespace = set.namespace().unwrap_or_default();
        let check = |set: &Value| validate(set).and_then(|()| self.check_grant(&namespace, &set["spec"]));
        let Applied { resource, action, trace_id } =
            ROLLOUTS.apply_object(&caller, set, it.validate_only, check).await?;
        Ok(Response::new(ApplyRolloutResponse { rollout: Some(resource), action: action.into(), trace_id }))
    }

    async fn get_rollout(&self, request: Request<GetRolloutRequest>) -> Answer<GetRolloutResponse> {
        let (caller, it) = self.callers.authenticate(request).await?;
        Ok(Response::new(GetRolloutResponse {
            rollout: Some(ROLLOUTS.get(&caller, &it.namespace, &it.name).await?),
        }))
    }

    async fn list_rollouts(&self, request: Request<ListRolloutsRequest>) -> Answer<ListRolloutsResponse> {
        let (caller, it) = self.callers.authenticate(request).await?;
        let (rollouts, next_page_token) = ROLLOUTS
            .list(&caller, &it.namespace, &it.label_selector, it.view(), it.page_size, &it.page_token)
            .await?;
        Ok(Response::new(ListRolloutsResponse { rollouts, next_page_token }))
    }

    async fn delete_rollout(&self, request: Request<DeleteRolloutRequest>) -> Answer<DeleteRolloutResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        self.delete(&caller, &request).await.map(Response::new)
    }

    async fn deploy(&self, request: Request<v1::DeployRequest>) -> Answer<v1::DeployResponse> {
        let (caller, it) = self.callers.authenticate(request).await?;
        windrose_deploy::deploy(&caller, self, it, validate).await.map(Response::new)
    }

    async fn list_rollout_revisions(
        &self,
        request: Request<v1::ListRolloutRevisionsRequest>,
    ) -> Answer<v1::ListRolloutRevisionsResponse> {
        let (caller, it) = self.callers.authenticate(request).await?;
        steer::history(&caller, it).await.map(Response::new)
    }

    async fn undo_rollout(
        &self,
        request: Request<v1::UndoRolloutRequest>,
    ) -> Answer<v1::UndoRolloutResponse> {
        let (caller, it) = self.callers.authenticate(request).await?;
        steer::undo(&caller, &self.reconciler, it).await.map(Response::new)
    }

    async fn pause_rollout(
        &self,
        request: Request<v1::PauseRolloutRequest>,
    ) -> Answer<v1::PauseRolloutResponse> {
        let (caller, it) = self.callers.authenticate(request).await?;
        steer::pause(&caller, it).await.map(Response::new)
    }

    async fn resume_rollout(
        &self,
        request: Request<v1::ResumeRolloutRequest>,
    ) -> Answer<v1::ResumeRolloutResponse> {
        let (caller, it) = self.callers.authenticate(request).await?;
        steer::resume(&caller, it).await.map(Response::new)
    }

    async fn abort_rollout(
        &self,
        request: Request<v1::AbortRolloutRequest>,
    ) -> Answer<v1::AbortRolloutResponse> {
        let (caller, it) = self.callers.authenticate(request).await?;
        steer::abort(&caller, &self.reconciler, it).await.map(Response::new)
    }

    async fn approve_rollout(
        &self,
        request: Request<v1::ApproveRolloutRequest>,
    ) -> Answer<v1::ApproveRolloutResponse> {
        let (caller, it) = self.callers.authenticate(request).await?;
        steer::approve(&caller, it).await.map(Response::new)
    }

    async fn confirm_removal(
        &self,
        request: Request<v1::ConfirmRemovalRequest>,
    ) -> Answer<v1::ConfirmRemovalResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        self.confirm(&caller, request).await.map(Response::new)
    }

    async fn explain_removals(
        &self,
        request: Request<v1::ExplainRemovalsRequest>,
    ) -> Answer<v1::ExplainRemovalsResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        self.removals_after(&caller, &request.changes).await.map(Response::new)
    }

    async fn render_rollout(
        &self,
        request: Request<v1::RenderRolloutRequest>,
    ) -> Answer<v1::RenderRolloutResponse> {
        let (caller, it) = self.callers.authenticate(request).await?;
        self.render(&caller, it).await.map(Response::new)
    }

    async fn diff_rollout(
        &self,
        request: Request<v1::DiffRolloutRequest>,
    ) -> Answer<v1::DiffRolloutResponse> {
        let (caller, it) = self.callers.authenticate(request).await?;
        self.diff(&caller, it).await.map(Response::new)
    }

    type WatchRolloutsStream = Answers<WatchRolloutsResponse>;

    async fn watch_rollouts(
        &self,
        request: Request<WatchRolloutsRequest>,
    ) -> Answer<Self::WatchRolloutsStream> {
        let (caller, it) = self.callers.authenticate(request).await?;
        let to_answer = |change| WatchRolloutsResponse {
            change: Some(match change {
                ResourceChange::Exists(rollout) => Change::Rollout(rollout),
                ResourceChange::Deleted(name) => Change::Deleted(name),
                ResourceChange::Synced => Change::Synced(true),
            }),
        };
        ROLLOUTS
            .watch(caller, &it.namespace, &it.label_selector, it.view(), to_answer)
            .await
            .map(Response::new)
    }
}

fn to_message(stored: Stored) -> Rollout {
    let status: ReplicaSetStatus = stored.part("/status");
    let Summary { desired_total, total, updated, applied, available, progressing, degraded } =
        status.summary.unwrap_or_default();
    let executor: Option<Executor> = stored.part("/spec/manifestWorkTemplate/executor");
    Rollout {
        conditions: convert::conditions(&status.conditions),
        placements: stored
            .part::<Vec<PlacementRef>>("/spec/placementRefs")
            .into_iter()
            .map(|it| it.name)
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
        paused: stored.part("/spec/paused"),
        awaited_approvals: awaited_approvals(&status),
        current_revision: status.current_revision.unwrap_or_default(),
        update_revision: status.update_revision.unwrap_or_default(),
        metadata: stored.metadata,
        document: stored.document,
    }
}

/// The gates, and the held removal, that wait for an approval.
fn awaited_approvals(status: &ReplicaSetStatus) -> Vec<String> {
    let gates = status.gates.iter().filter(|gate| gate.awaits_approval).map(|gate| gate.name.clone());
    gates.chain(status.removal.as_ref().and_then(|removal| removal.gate.clone())).collect()
}
