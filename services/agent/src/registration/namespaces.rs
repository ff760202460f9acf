//! Creates the namespaces that the cluster's cluster sets ask for. One that is no longer asked for is never deleted.

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;
use kube::Client;
use serde_json::json;
use sha2::{Digest, Sha256};
use windrose_api::cluster::ManagedNamespaceStatus;
use windrose_api::condition::Condition;
use windrose_controller::{Key, Objects};

/// The label key whose value is `true` while the hub at `server` asks for a namespace, and `false` afterwards.
pub(super) fn label(server: &str) -> String {
    format!("clusterset.open-cluster-management.io/{}", &hex::encode(Sha256::digest(server))[..63])
}

/// Applies the `wanted` namespaces and sets their conditions. `marked` are the namespaces whose label is `true`.
/// Returns the last failure, if any.
pub(super) async fn reconcile(
    cluster: &Client,
    label: &str,
    marked: &BTreeSet<Arc<str>>,
    wanted: &mut [ManagedNamespaceStatus],
) -> kube::Result<()> {
    let mark = async |name: &str, value: &str| {
        let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": {label: value}}});
        // A field manager for each hub, so that one's apply does not remove another's label.
        Objects::of::<Namespace>(cluster).apply(&Key::new("", name), label, &namespace).await
    };
    let mut outcome = Ok(());
    for name in marked.iter().filter(|name| wanted.iter().all(|namespace| *namespace.name != ***name)) {
        outcome = mark(name, "false").await.and(outcome);
    }
    for namespace in wanted {
        let applied = if marked.contains(namespace.name.as_str()) {
            Ok(())
        } else {
            mark(&namespace.name, "true").await
        };
        let (reason, message) = match &applied {
            Ok(()) => ("NamespaceApplied", "the namespace exists".to_owned()),
            Err(error) => ("NamespaceApplyFailed", error.to_string()),
        };
        namespace
            .conditions
            .set(Condition::new("NamespaceAvailable", applied.is_ok(), reason, message), Timestamp::now());
        outcome = applied.and(outcome);
    }
    outcome
}
