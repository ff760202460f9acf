//! `OperatorService`.

use std::collections::BTreeMap;

use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::Value;
use tonic::{Request, Response, Status};
use windrose_api::object::Object;
use windrose_api::operator::{ClusterManager, ClusterManagerSpec, InstallationStatus};
use windrose_grpc_server::{
    ApplyResult, Caller, Callers, ResourceChange, Resources, ResponseStream, RpcResult, StoredResource,
    convert, errors,
};
use windrose_install::hub::{HubFacts, HubInstallation};
use windrose_proto::v1::operator_service_server::OperatorService;
use windrose_proto::v1::watch_installations_response::Change;
use windrose_proto::v1::{self, Installation, ObjectAction, ObjectChange, ObjectName, View};

use crate::compare::differences;

type Managers = Resources<ClusterManager, Installation>;
const MANAGERS: Managers = Resources::new(to_message);

/// Serves `OperatorService`, with each caller's own permissions.
pub(crate) struct OperatorApi {
    pub callers: Callers,
}

#[tonic::async_trait]
impl OperatorService for OperatorApi {
    async fn get_installation(
        &self,
        request: Request<v1::GetInstallationRequest>,
    ) -> RpcResult<v1::GetInstallationResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        errors::require("name", &request.name)?;
        let object = Managers::api(&caller, "").get(&request.name).await.map_err(errors::from_kubernetes)?;
        Ok(Response::new(v1::GetInstallationResponse {
            installation: Some(MANAGERS.message(object, View::Full)),
        }))
    }

    async fn list_installations(
        &self,
        request: Request<v1::ListInstallationsRequest>,
    ) -> RpcResult<v1::ListInstallationsResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        let (installations, next_page_token) =
            MANAGERS.list(&caller, "", "", request.view(), request.page_size, &request.page_token).await?;
        Ok(Response::new(v1::ListInstallationsResponse { installations, next_page_token }))
    }

    async fn apply_installation(
        &self,
        request: Request<v1::ApplyInstallationRequest>,
    ) -> RpcResult<v1::ApplyInstallationResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        let mut desired = Managers::read(&request.document, "")?;
        desired.metadata.namespace = None;
        let name = desired.name_any();
        let before = live_spec(&caller, &name).await?;
        let ApplyResult { resource, action, .. } =
            MANAGERS.apply_object(&caller, desired, request.validate_only, validate).await?;
        let after = spec_of(&serde_json::from_str(&resource.document).unwrap_or_default())?;
        // Rendering every object twice would hold up the service's one thread, and with it the gateway's pings.
        let changes = tokio::task::spawn_blocking(move || changes(&name, before.as_ref(), &after)).await;
        let changes = changes.map_err(|error| Status::internal(error.to_string()))?;
        Ok(Response::new(v1::ApplyInstallationResponse {
            installation: Some(resource),
            action: action.into(),
            changes,
        }))
    }

    type WatchInstallationsStream = ResponseStream<v1::WatchInstallationsResponse>;

    async fn watch_installations(
        &self,
        request: Request<v1::WatchInstallationsRequest>,
    ) -> RpcResult<Self::WatchInstallationsStream> {
        let (caller, request) = self.callers.authenticate(request).await?;
        let to_response = |change| v1::WatchInstallationsResponse {
            change: Some(match change {
                ResourceChange::Exists(installation) => Change::Installation(installation),
                ResourceChange::Deleted(name) => Change::Deleted(name),
                ResourceChange::Synced => Change::Synced(true),
            }),
        };
        MANAGERS.watch(caller, "", "", request.view(), to_response).await.map(Response::new)
    }
}

fn to_message(stored: StoredResource) -> Installation {
    let status: InstallationStatus = stored.field("/status");
    let waits_for = status.hub_waits_for(stored.object_meta.generation.unwrap_or_default());
    Installation {
        ready: waits_for.is_none(),
        progress: waits_for.unwrap_or_default().to_owned(),
        conditions: convert::conditions(&status.conditions),
        metadata: stored.metadata,
        document: stored.document,
    }
}

async fn live_spec(caller: &Caller, name: &str) -> Result<Option<ClusterManagerSpec>, Status> {
    let live = Managers::api(caller, "").get_opt(name).await.map_err(errors::from_kubernetes)?;
    Ok(live.and_then(|manager: DynamicObject| spec_of(&manager.data).ok()))
}

fn spec_of(manager: &Value) -> Result<ClusterManagerSpec, Status> {
    serde_json::from_value(manager["spec"].clone())
        .map_err(|error| errors::invalid("spec", error.to_string()))
}

fn validate(manager: &Value) -> Result<(), Status> {
    HubInstallation::new("", &spec_of(manager)?)
        .validation_error()
        .map_or(Ok(()), |problem| Err(errors::invalid("spec.deployOption", problem)))
}

/// The objects that the operator would create, update or delete to get from one spec to the other.
fn changes(name: &str, before: Option<&ClusterManagerSpec>, after: &ClusterManagerSpec) -> Vec<ObjectChange> {
    let before = before.map(|spec| objects(name, spec)).unwrap_or_default();
    let after = objects(name, after);
    let change = |object: &Object, action: ObjectAction, fields| ObjectChange {
        object: Some(ObjectName {
            group: object.resource.group.clone(),
            kind: object.resource.kind.clone(),
            namespace: object.namespace().to_owned(),
            name: object.name().to_owned(),
        }),
        action: action.into(),
        fields,
    };
    let written = after.iter().filter_map(|(id, new)| match before.get(id) {
        None => Some(change(new, ObjectAction::Create, Vec::new())),
        Some(old) => (old.body != new.body)
            .then(|| change(new, ObjectAction::Update, differences(&old.body, &new.body))),
    });
    let pruned = before
        .iter()
        .filter(|(id, old)| !after.contains_key(*id) && old.resource.kind != "CustomResourceDefinition");
    written.chain(pruned.map(|(_, old)| change(old, ObjectAction::Delete, Vec::new()))).collect()
}

/// The hub's objects as far as the spec alone determines them, by kind and name.
fn objects(name: &str, spec: &ClusterManagerSpec) -> BTreeMap<String, Object> {
    let hub = HubInstallation::new(name, spec);
    let crds = hub.crds(Some("")).iter().map(Object::of).collect();
    let all = [
        crds,
        hub.bootstrap_rbac(),
        hub.rbac(),
        hub.services(),
        hub.runtime(&HubFacts::default()),
        hub.policies(),
        hub.webhooks(""),
    ];
    all.into_iter().flatten().map(|object| (object.to_string(), object)).collect()
}
