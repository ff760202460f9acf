//! The Secrets on the hub that a request gives an app.

use windrose_api::work::{SecretRef, SecretTarget};
use windrose_app_files::AppObject;
use windrose_proto::v1::{DeployRequest, DeploySecret, DeploySetting};

use crate::request::is_unset;

/// The `secretRefs`. Each Secret of the request replaces the stored one that has its target. Those in the app's earlier
/// target namespace move with the app.
pub(crate) fn merge(
    request: &DeployRequest,
    mut references: Vec<SecretRef>,
    earlier_namespace: Option<&str>,
    namespace: &str,
) -> Vec<SecretRef> {
    if is_unset(request, DeploySetting::Secrets) {
        return Vec::new();
    }
    for target in references.iter_mut().map(|reference| &mut reference.target) {
        if Some(target.namespace.as_str()) == earlier_namespace {
            namespace.clone_into(&mut target.namespace);
        }
    }
    for DeploySecret { name, target_namespace, target_name } in request.secrets.iter().cloned() {
        let namespace = if target_namespace.is_empty() { namespace.to_owned() } else { target_namespace };
        let target = SecretTarget { namespace, name: Some(target_name).filter(|name| !name.is_empty()) };
        let new = SecretRef { name, target };
        match references.iter_mut().find(|old| old.target() == new.target()) {
            Some(old) => *old = new,
            None => references.push(new),
        }
    }
    references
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
        let first = request(vec![secret("db-v1", "", "db"), secret("tls", "", ""), secret("ca", "mesh", "")]);
        let stored = merge(&first, Vec::new(), None, "shop");
        let merged = merge(&request(vec![secret("db-v2", "", "db")]), stored, Some("shop"), "store");
        let described: Vec<_> = merged
            .iter()
            .map(|reference| format!("{}={}", reference.name, reference.target().join("/")))
            .collect();
        assert_eq!(described, ["db-v2=store/db", "tls=store/tls", "ca=mesh/ca"]);
    }
}
