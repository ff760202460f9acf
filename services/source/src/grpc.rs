//! Implements `SourceService`. Each call writes its request into a replica set, so any replica can take it.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{ApiResource, DynamicObject, Patch, PatchParams};
use kube::{Api, Client};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tonic::{Request, Response, Status};
use windrose_api::work::{
    CONFIRMATION_ANNOTATION, ManifestWorkReplicaSet, PUSH_ANNOTATION, REFRESH_ANNOTATION, SourceStatus,
};
use windrose_grpc_server::{Callers, RpcResult, convert, errors};
use windrose_proto::v1::source_service_server::SourceService;
use windrose_proto::v1::{
    ConfirmSourceRequest, ConfirmSourceResponse, ReceivePushRequest, ReceivePushResponse,
    RefreshSourceRequest, RefreshSourceResponse,
};

use crate::controller::Cache;
use crate::push::{MIN_TOKEN_BYTES, is_authentic};

const FIELD_MANAGER: &str = "windrose-source";
const MIN_DIGITS: usize = 7;
const TOKEN_KEY: &str = "token";

pub(crate) struct SourceApi {
    pub callers: Callers,
    /// The service's own, for a push, whose sender has no account on the hub.
    pub client: Client,
    pub cache: Arc<Mutex<Cache>>,
}

/// A replica set that has a source.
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
        let subject = Subject::read(caller.client(), &request.namespace, request.name).await?;
        let refresh = now();
        subject.annotate(REFRESH_ANNOTATION, refresh.as_str().into()).await?;
        Ok(Response::new(RefreshSourceResponse { refresh }))
    }

    async fn confirm_source(
        &self,
        request: Request<ConfirmSourceRequest>,
    ) -> RpcResult<ConfirmSourceResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        let subject = Subject::read(caller.client(), &request.namespace, request.name).await?;
        if request.confirmation.len() < MIN_DIGITS {
            return Err(errors::invalid("confirmation", format!("needs at least {MIN_DIGITS} digits")));
        }
        let status = SourceStatus::deserialize(&subject.live.data["status"]["source"]).unwrap_or_default();
        let waiting = status.latest.zip(status.confirmation);
        let (version, confirmation) =
            waiting.ok_or_else(|| Status::failed_precondition("nothing needs confirmation"))?;
        if !confirmation.starts_with(&request.confirmation) {
            return Err(Status::failed_precondition(format!(
                "{version} has the confirmation {confirmation}, and waits since {}",
                status.message
            )));
        }
        subject.annotate(CONFIRMATION_ANNOTATION, confirmation.into()).await?;
        Ok(Response::new(ConfirmSourceResponse { version }))
    }

    /// One write tells every replica, since each watches all the replica sets.
    async fn receive_push(&self, request: Request<ReceivePushRequest>) -> RpcResult<ReceivePushResponse> {
        let request = request.into_inner();
        // The same for every cause, so that it tells nothing about the hub.
        let refused = || {
            Status::unauthenticated(format!(
                "a push needs a rollout with this webhookSecretName, and the {TOKEN_KEY} of at least {MIN_TOKEN_BYTES} \
                 characters in that Secret"
            ))
        };
        let keys: Vec<_> =
            self.cache.lock().with_webhook(&request.namespace, &request.secret_name).cloned().collect();
        let first = keys.iter().min().ok_or_else(refused)?;
        let secret = Api::<Secret>::namespaced(self.client.clone(), &first.namespace)
            .get_opt(&request.secret_name)
            .await;
        let secret = secret.map_err(|_| Status::unavailable("the hub's API server does not answer"))?;
        let token = secret.and_then(|secret| secret.data?.remove(TOKEN_KEY)).unwrap_or_default().0;
        if !is_authentic(&request, token.trim_ascii()) {
            return Err(refused());
        }
        let subject = Subject::read(&self.client, &first.namespace, first.name.to_string()).await?;
        subject.annotate(PUSH_ANNOTATION, now().into()).await?;
        Ok(Response::new(ReceivePushResponse { rollout_count: convert::count(keys.len()) }))
    }
}

/// Later ones sort after earlier ones.
fn now() -> String {
    format!("{:.9}", Timestamp::now())
}

impl Subject {
    async fn read(client: &Client, namespace: &str, name: String) -> Result<Self, Status> {
        errors::require("namespace", namespace).and(errors::require("name", &name))?;
        let resource = ApiResource::erase::<ManifestWorkReplicaSet>(&());
        let api: Api<DynamicObject> = Api::namespaced_with(client.clone(), namespace, &resource);
        let live = api.get(&name).await.map_err(errors::from_kubernetes)?;
        match live.data["spec"]["source"].is_object() {
            true => Ok(Self { api, name, live }),
            false => Err(Status::failed_precondition(format!("the rollout {name} has no source"))),
        }
    }

    async fn annotate(&self, annotation: &str, value: Value) -> Result<(), Status> {
        let patch = json!({"metadata": {"annotations": {annotation: value}}});
        let params = PatchParams { field_manager: Some(FIELD_MANAGER.to_owned()), ..PatchParams::default() };
        self.api
            .patch(&self.name, &params, &Patch::Merge(patch))
            .await
            .map(drop)
            .map_err(errors::from_kubernetes)
    }
}
