//! Implements `SourceService`. Each call writes into the replica set with the caller's permissions, so any replica can
//! take it.

use jiff::Timestamp;
use kube::Api;
use kube::api::{ApiResource, DynamicObject, Patch, PatchParams};
use serde::Deserialize;
use serde_json::{Value, json};
use tonic::{Request, Response, Status};
use windrose_api::work::{
    CONFIRMATION_ANNOTATION, ManifestWorkReplicaSet, REFRESH_ANNOTATION, SourcePhase, SourceStatus,
};
use windrose_grpc_server::{Caller, Callers, RpcResult, errors};
use windrose_proto::v1::source_service_server::SourceService;
use windrose_proto::v1::{
    ConfirmSourceRequest, ConfirmSourceResponse, RefreshSourceRequest, RefreshSourceResponse,
};

const FIELD_MANAGER: &str = "windrose-source";
/// As short as git abbreviates a hash.
const MIN_COMMIT_DIGITS: usize = 7;

pub(crate) struct SourceApi {
    pub callers: Callers,
}

/// A replica set that has a source, as the caller has read it.
struct Subject {
    api: Api<DynamicObject>,
    name: String,
    live: DynamicObject,
}

#[tonic::async_trait]
impl SourceService for SourceApi {
    async fn refresh_source(
        &self,
        request: Request<RefreshSourceRequest>,
    ) -> RpcResult<RefreshSourceResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        let subject = Subject::read(&caller, &request.namespace, request.name).await?;
        let refresh = format!("{:.9}", Timestamp::now());
        subject.patch(json!({"metadata": {"annotations": {REFRESH_ANNOTATION: refresh}}})).await?;
        Ok(Response::new(RefreshSourceResponse { refresh }))
    }

    async fn confirm_source(
        &self,
        request: Request<ConfirmSourceRequest>,
    ) -> RpcResult<ConfirmSourceResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        let subject = Subject::read(&caller, &request.namespace, request.name).await?;
        if request.commit.len() < MIN_COMMIT_DIGITS {
            return Err(errors::invalid("commit", format!("needs at least {MIN_COMMIT_DIGITS} digits")));
        }
        let status = SourceStatus::deserialize(&subject.live.data["status"]["source"]).unwrap_or_default();
        let commit = match status.commit.filter(|_| status.phase == SourcePhase::NeedsConfirmation) {
            Some(commit) if commit.starts_with(&request.commit) => commit,
            Some(other) => {
                return Err(Status::failed_precondition(format!(
                    "the commit that needs confirmation is {other}"
                )));
            }
            None => return Err(Status::failed_precondition("no commit needs confirmation")),
        };
        subject
            .patch(json!({"metadata": {"annotations": {CONFIRMATION_ANNOTATION: status.confirmation}}}))
            .await?;
        Ok(Response::new(ConfirmSourceResponse { commit }))
    }
}

impl Subject {
    async fn read(caller: &Caller, namespace: &str, name: String) -> Result<Self, Status> {
        errors::require("namespace", namespace).and(errors::require("name", &name))?;
        let resource = ApiResource::erase::<ManifestWorkReplicaSet>(&());
        let api: Api<DynamicObject> = Api::namespaced_with(caller.client().clone(), namespace, &resource);
        let live = api.get(&name).await.map_err(errors::from_kubernetes)?;
        match live.data["spec"]["source"].is_object() {
            true => Ok(Self { api, name, live }),
            false => Err(Status::failed_precondition(format!("the rollout {name} has no source"))),
        }
    }

    async fn patch(&self, patch: Value) -> Result<(), Status> {
        let params = PatchParams { field_manager: Some(FIELD_MANAGER.to_owned()), ..PatchParams::default() };
        self.api
            .patch(&self.name, &params, &Patch::Merge(patch))
            .await
            .map(drop)
            .map_err(errors::from_kubernetes)
    }
}
