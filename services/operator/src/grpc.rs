//! `OperatorService`.

use std::collections::BTreeMap;

use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::Value;
use tonic::{Request, Response, Status};
use windrose_api::object::Object;
use windrose_api::operator::{ClusterManager, ClusterManagerSpec, InstallationStatus};
use windrose_grpc_server::{
    Answer, Answers, Applied, Caller, Callers, ResourceChange, Resources, Stored, convert, errors,
};
use windrose_install::hub::{Facts, Hub};
use windrose_proto::v1::operator_service_server::OperatorService;
use windrose_proto::v1::watch_installations_response::Change;
use windrose_proto::v1::{self, Installation, ObjectAction, ObjectChange, ObjectName, View};

use crate::compare::differences;

type Managers = Resources<ClusterManager, Installation>;
const MANAGERS: Managers = Resources::new(to_message);

pub(crate) struct Installations {
    pub callers: Callers,
}

#[tonic::async_trait]
impl OperatorService for Installations {
    async fn get_installation(
        &self,
        request: Request<v1::GetInstallationRequest>,
    ) -> Answer<v1::GetInstallationResponse> {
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
    ) -> Answer<v1::ListInstallationsResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        let (installations, next_page_token) =
            MANAGERS.list(&caller, "", "", request.view(), request.page_size, &request.page_token).await?;
        Ok(Response::new(v1::ListInstallationsResponse { installations, next_page_token }))
    }

    async fn apply_installation(
        &self,
        request: Request<v1::ApplyInstallationRequest>,
    ) -> Answer<v1::ApplyInstallationResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        let mut desired = Managers::read(&request.document, "")?;
        desired.metadata.namespace = None;
        let name = desired.name_any();
        let before = live_spec(&caller, &name).await?;
        let Applied { resource, action, .. } =
            MANAGERS.apply_object(&caller, desired, request.validate_only, validate).await?;
        let after = spec_of(&serde_json::from_str(&resource.document).unwrap_or_default())?;
        let changes = changes(&name, before.as_ref(), &after);
        Ok(Response::new(v1::ApplyInstallationResponse {
            installation: Some(resource),
            action: action.into(),
            changes,
        }))
    }

    type WatchInstallationsStream = Answers<v1::WatchInstallationsResponse>;

    async fn watch_installations(
        &self,
        request: Request<v1::WatchInstallationsRequest>,
    ) -> Answer<Self::WatchInstallationsStream> {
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

fn to_message(stored: Stored) -> Installation {
    let status: InstallationStatus = stored.part("/status");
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
    Hub::new("", &spec_of(manager)?)
        .fault()
        .map_or(Ok(()), |problem| Err(errors::invalid("spec.deployOption", problem)))
}

/// What the operator does to get from one spec to the other.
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

/// Those that the spec alone decides.
fn objects(name: &str, spec: &ClusterManagerSpec) -> BTreeMap<String, Object> {
    let hub = Hub::new(name, spec);
    let crds = hub.crds(Some("")).iter().map(Object::of).collect();
    let all = [
        crds,
        hub.bootstrap(),
        hub.identities(),
        hub.services(),
        hub.runtime(&Facts::default()),
        hub.policies(),
        hub.webhooks(""),
    ];
    all.into_iter().flatten().map(|object| (object.to_string(), object)).collect()
}
