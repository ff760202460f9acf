//! The Secrets on the hub that a request gives an app, and what keeps a cluster's Secret from losing their data.

use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use serde::Deserialize;
use serde_json::Value;
use tonic::Status;
use windrose_api::work::{ClusterValue, SecretRef, SecretTarget, ValueSource};
use windrose_app_files::AppObject;
use windrose_grpc_server::{Caller, errors};
use windrose_proto::v1::{DeployRequest, DeploySecret, DeploySetting};

use crate::request::is_unset;
use crate::stored::manifests;

/// The `secretRefs`. Each Secret of the request replaces the stored one that has its target. Those in the app's earlier
/// target namespace move with the app.
pub(crate) fn merge(
    request: &DeployRequest,
    mut references: Vec<SecretRef>,
    earlier_namespace: Option<&str>,
    namespace: &str,
) -> Result<Vec<SecretRef>, Status> {
    if is_unset(request, DeploySetting::Secrets) {
        return Ok(Vec::new());
    }
    for name in &request.removed_secrets {
        references.retain(|reference| reference.name != *name);
    }
    for target in references.iter_mut().map(|reference| &mut reference.target) {
        if Some(target.namespace.as_str()) == earlier_namespace {
            namespace.clone_into(&mut target.namespace);
        }
    }
    let mut given = Vec::<SecretRef>::new();
    for DeploySecret { name, target_namespace, target_name } in request.secrets.iter().cloned() {
        let namespace = if target_namespace.is_empty() { namespace.to_owned() } else { target_namespace };
        let target = SecretTarget { namespace, name: Some(target_name).filter(|name| !name.is_empty()) };
        let new = SecretRef { name, target };
        if given.iter().any(|earlier| earlier.target() == new.target()) {
            return Err(errors::invalid(
                "secrets",
                format!("two have the target {}", new.target().join("/")),
            ));
        }
        given.push(new.clone());
        match references.iter_mut().find(|old| old.target() == new.target()) {
            Some(old) => *old = new,
            None => references.push(new),
        }
    }
    Ok(references)
}

/// Refuses a Secret or a key that the request names and the hub lacks, since a misspelt one would stay with the app.
/// Admission refuses the caller who may not read it.
pub(crate) async fn require_existing(
    caller: &Caller,
    namespace: &str,
    request: &DeployRequest,
) -> Result<(), Status> {
    let api = Api::<Secret>::namespaced(caller.client().clone(), namespace);
    let whole = request.secrets.iter().map(|secret| ("secrets", &secret.name, None));
    let values = request.values.iter().map(|value| ("values", &value.secret_name, Some(&value.key)));
    for (field, name, key) in
        whole.chain(values).filter(|(_, name, _)| !name.is_empty() && !name.contains("{{"))
    {
        let is_name = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte));
        let found = if is_name { api.get_opt(name).await } else { Ok(None) };
        let problem = match (found, key) {
            (Err(kube::Error::Api(refusal)), _) if refusal.is_forbidden() => continue,
            (Err(error), _) => return Err(errors::from_kubernetes(error)),
            (Ok(None), _) => format!("there is no Secret {name} in the hub namespace {namespace}"),
            (Ok(Some(secret)), Some(key))
                if secret.data.as_ref().is_none_or(|data| !data.contains_key(key)) =>
            {
                format!("the Secret {name} has no key {key}")
            }
            (Ok(Some(_)), _) => continue,
        };
        return Err(errors::invalid(field, problem));
    }
    Ok(())
}

/// Refuses to end a reference whose target is among the app's `objects`. The files' data would replace the hub's.
pub(crate) fn check_ended(
    stored: &[SecretRef],
    references: &[SecretRef],
    objects: &[AppObject],
) -> Result<(), Status> {
    match replaced_by_files(stored, references, objects.iter().map(|object| &object.manifest)) {
        None => Ok(()),
        Some(name) => Err(Status::failed_precondition(format!(
            "the Secret {name} has its data from the hub, and would get that of the files; keep the reference, or give \
             --allow-data-loss (allow_data_loss in the API)"
        ))),
    }
}

/// Refuses an undo that would bring back a password from before it was kept on the hub. `current` and `earlier` have
/// the spec's `REVISION_FIELDS`, and `template` is the earlier one with all its objects.
pub fn check_undo_of_secrets(
    number: i64,
    current: &Value,
    earlier: &Value,
    template: &Value,
) -> Result<(), Status> {
    let [references, earlier_references] =
        [current, earlier].map(|spec| Vec::<SecretRef>::deserialize(&spec["secretRefs"]).unwrap_or_default());
    let [values, earlier_values] = [current, earlier].map(|spec| {
        let all = Vec::<ClusterValue>::deserialize(&spec["clusterValues"]).unwrap_or_default();
        all.into_iter()
            .filter(|value| value.from == ValueSource::Secret)
            .map(|value| value.name)
            .collect::<Vec<_>>()
    });
    let has_secret = manifests(template).iter().any(|manifest| manifest["kind"] == "Secret");
    let ended_value = values.iter().find(|name| has_secret && !earlier_values.contains(name));
    let ended = replaced_by_files(&references, &earlier_references, manifests(template).iter())
        .map(|name| format!("the Secret {name}"))
        .or(ended_value.map(|name| format!("the value {name}")));
    ended.map_or(Ok(()), |subject| {
        Err(Status::failed_precondition(format!(
            "revision {number} does not take {subject} from the hub, and would bring back what its files have; deploy \
             the earlier files instead"
        )))
    })
}

/// The first target that is in `old`, not in `new`, and among the `manifests`.
fn replaced_by_files<'a>(
    old: &[SecretRef],
    new: &[SecretRef],
    mut manifests: impl Iterator<Item = &'a Value>,
) -> Option<String> {
    let ended: Vec<_> = old.iter().filter(|old| new.iter().all(|new| new.target() != old.target())).collect();
    let replaced =
        manifests.find_map(|manifest| ended.iter().find(|reference| reference.is_target(manifest)))?;
    Some(replaced.target().join("/"))
}

/// Adds the Secrets that clusters get by these references alone.
pub(crate) fn add_targets(objects: &mut Vec<AppObject>, references: &[SecretRef]) {
    let missing = SecretRef::missing_targets(references, objects.iter().map(|object| &object.manifest));
    objects.extend(missing.into_iter().map(AppObject::new));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_replaces_the_one_with_its_target_and_the_others_move_with_the_app() {
        let secret = |name: &str, target_namespace: &str, target_name: &str| DeploySecret {
            name: name.into(),
            target_namespace: target_namespace.into(),
            target_name: target_name.into(),
        };
        let request = |secrets| DeployRequest { secrets, ..DeployRequest::default() };
        let first = request(vec![
            secret("db-v1", "", "db"),
            secret("tls", "", ""),
            secret("ca", "mesh", ""),
            secret("old", "", ""),
        ]);
        let stored = merge(&first, Vec::new(), None, "shop").unwrap();
        merge(&request(vec![secret("a", "", "x"), secret("b", "", "x")]), Vec::new(), None, "shop")
            .unwrap_err();
        let second =
            DeployRequest { removed_secrets: vec!["old".into()], ..request(vec![secret("db-v2", "", "db")]) };
        let merged = merge(&second, stored, Some("shop"), "store").unwrap();
        let described: Vec<_> = merged
            .iter()
            .map(|reference| format!("{}={}", reference.name, reference.target().join("/")))
            .collect();
        assert_eq!(described, ["db-v2=store/db", "tls=store/tls", "ca=mesh/ca"]);
    }
}
