//! An app, as the rollouts that `windrose deploy` has labelled.

use serde_json::Value;
use tonic::{Code, Status};
use windrose_api::work::{APP_LABEL, is_part};
use windrose_proto::v1::{self, DeleteRolloutRequest, Removal, Rollout, View, WorkState};

use crate::client::{GatewayClient, all_pages};
use crate::get::Listed;
use crate::removal;

/// The app's rollouts, with the one that has the app's name last. Fails with NOT_FOUND if there is none.
pub(crate) async fn parts(
    client: &GatewayClient,
    namespace: &str,
    name: &str,
    view: View,
) -> Result<Vec<Rollout>, Status> {
    if name.is_empty() || !windrose_api::selector::is_label_value(name) {
        return Err(not_found(namespace, name));
    }
    let page = async |page_token| {
        let request = v1::ListRolloutsRequest {
            namespace: namespace.to_owned(),
            label_selector: format!("{APP_LABEL}={name}"),
            view: view.into(),
            page_size: 0,
            page_token,
        };
        let page = client.rollouts().list_rollouts(request).await?.into_inner();
        Ok((page.rollouts, page.next_page_token))
    };
    let mut parts = all_pages(page).await?;
    parts.retain(|part| is_part(name, name_of(part)));
    parts.sort_by_key(|part| name_of(part) == name);
    if parts.is_empty() { Err(not_found(namespace, name)) } else { Ok(parts) }
}

pub(crate) fn name_of(part: &Rollout) -> &str {
    part.metadata.as_ref().map_or("", |metadata| &metadata.name)
}

/// Deletes the workloads before what they depend on, and the placement last. Also finishes an earlier attempt. Returns
/// what is removed from the clusters.
pub(crate) async fn delete(
    client: &GatewayClient,
    deletion: &DeleteRolloutRequest,
) -> Result<Option<Removal>, Status> {
    let DeleteRolloutRequest { namespace, name, validate_only, .. } = deletion;
    let parts = existing(parts(client, namespace, name, View::Full).await)?.unwrap_or_default();
    if parts.is_empty() {
        require_no_works(client, namespace, name).await?;
    }
    if !deletion.keep_workloads {
        check_same_delete_option(name, &parts)?;
    }
    let request = v1::GetPlacementRequest { namespace: namespace.to_owned(), name: name.to_owned() };
    let placement = existing(client.placements().get_placement(request).await)?
        .and_then(|response| response.into_inner().placement?.metadata)
        .filter(|metadata| metadata.labels.get(APP_LABEL).is_some_and(|app| app == name));
    if parts.is_empty() && placement.is_none() {
        return Err(not_found(namespace, name));
    }
    let mut removals = Vec::new();
    for part in parts.iter().rev() {
        let request = DeleteRolloutRequest { name: name_of(part).to_owned(), ..deletion.clone() };
        let response = existing(client.rollouts().delete_rollout(request).await)?;
        removals.extend(response.and_then(|response| response.into_inner().removal));
    }
    if let Some(v1::Metadata { namespace, name, .. }) = placement {
        let request = v1::DeletePlacementRequest { namespace, name, validate_only: *validate_only };
        existing(client.placements().delete_placement(request).await)?;
    }
    Ok(removal::merge(removals))
}

/// Works outlive a rollout that is deleted with its CRD, or whose finalizer is removed. Only a rollout deletes them.
async fn require_no_works(client: &GatewayClient, namespace: &str, name: &str) -> Result<(), Status> {
    let scope = v1::Scope { namespace: namespace.to_owned(), rollout: name.to_owned(), ..Default::default() };
    let request = v1::ListFailuresRequest { scope: Some(scope), ..Default::default() };
    let failures = match client.status().list_failures(request).await {
        Err(status) if matches!(status.code(), Code::PermissionDenied | Code::Unimplemented) => return Ok(()),
        response => response?.into_inner().failures,
    };
    let has_rollout = existing(Rollout::get(client, namespace.to_owned(), name.to_owned()).await)?.is_some();
    let mut works = failures.iter().flat_map(|failure| &failure.works);
    match works.find(|work| !has_rollout && work.state() != WorkState::Deleting) {
        None => Ok(()),
        Some(work) => Err(Status::failed_precondition(format!(
            "its rollout is gone, but it still runs on clusters such as {}; deploy it again, which adopts those \
             copies, and then delete it",
            work.cluster
        ))),
    }
}

/// Refuses parts whose `deleteOption` differs from the last part's. A Namespace in an earlier part would take with it
/// the workloads that the last part is told to keep.
fn check_same_delete_option(app: &str, parts: &[Rollout]) -> Result<(), Status> {
    let option = |part: &Rollout| {
        let document: Value = part.document.parse().unwrap_or_default();
        document["spec"]["manifestWorkTemplate"]["deleteOption"].clone()
    };
    let wanted = parts
        .iter()
        .find(|part| name_of(part) == app)
        .map(option)
        .filter(|delete_option| !delete_option.is_null());
    match wanted.and_then(|wanted| parts.iter().find(|part| option(part) != wanted)) {
        None => Ok(()),
        Some(part) => Err(Status::failed_precondition(format!(
            "{} lacks the deleteOption of {app}; deploy the app once more, which copies it to every part",
            name_of(part)
        ))),
    }
}

/// `None` for NOT_FOUND.
pub(crate) fn existing<T>(response: Result<T, Status>) -> Result<Option<T>, Status> {
    match response {
        Err(status) if status.code() == Code::NotFound => Ok(None),
        response => response.map(Some),
    }
}

fn not_found(namespace: &str, name: &str) -> Status {
    Status::not_found(format!("there is no app {name} in {namespace}"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_app_is_not_deleted_while_only_its_last_part_would_orphan() {
        let part = |name: &str, orphans: bool| {
            let option = orphans.then(|| json!({"propagationPolicy": "Orphan"}));
            let document = json!({"spec": {"manifestWorkTemplate": {"deleteOption": option}}}).to_string();
            let metadata = Some(v1::Metadata { name: name.to_owned(), ..Default::default() });
            Rollout { metadata, document, ..Default::default() }
        };
        for (earlier, last, is_allowed) in [(false, true, false), (true, true, true), (true, false, true)] {
            assert_eq!(
                check_same_delete_option("a", &[part("a-1", earlier), part("a", last)]).is_ok(),
                is_allowed
            );
        }
    }
}
