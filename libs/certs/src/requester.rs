//! Who made a signing request that came through the broker.

use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use windrose_api::HubService;
use windrose_api::cluster::REQUESTER_ANNOTATION;

/// On a signing request that the broker has created: the groups of the broker's caller, as JSON.
pub const REQUESTER_GROUPS_ANNOTATION: &str = "windrose.dev/csr-groups";

/// Replaces the broker with the broker's caller as the request's user. Anyone can write the annotations that name the
/// caller, so they count only on a request that the broker of the hub in `namespace` has created.
#[must_use]
pub fn with_true_requester(
    mut request: CertificateSigningRequest,
    namespace: &str,
) -> CertificateSigningRequest {
    let spec = &mut request.spec;
    if spec.username
        == Some(format!("system:serviceaccount:{namespace}:{}", HubService::Broker.object_name()))
    {
        let annotation = |key: &str| request.metadata.annotations.as_ref()?.get(key);
        spec.username = annotation(REQUESTER_ANNOTATION).cloned();
        spec.groups =
            annotation(REQUESTER_GROUPS_ANNOTATION).and_then(|groups| serde_json::from_str(groups).ok());
        spec.uid = None;
        spec.extra = None;
    }
    request
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_hubs_own_broker_speaks_for_another() {
        for (maker, expected) in [
            ("system:serviceaccount:hub:windrose-broker", ("edge", "agents")),
            (
                "system:serviceaccount:mine:windrose-broker",
                ("system:serviceaccount:mine:windrose-broker", "own"),
            ),
        ] {
            let annotations =
                json!({REQUESTER_ANNOTATION: "edge", REQUESTER_GROUPS_ANNOTATION: r#"["agents"]"#});
            let spec = json!({"username": maker, "groups": ["own"], "request": "", "signerName": "s"});
            let request = json!({"metadata": {"annotations": annotations}, "spec": spec});
            let spec = with_true_requester(serde_json::from_value(request).unwrap(), "hub").spec;
            assert_eq!((&*spec.username.unwrap(), &*spec.groups.unwrap().concat()), expected);
        }
    }
}
