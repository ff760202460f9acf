//! What an agent may write for its registration.
//!
//! The broker writes with its own permissions, so the admission policies that restrict agents do not apply. Each
//! request is therefore built anew from the few fields that an agent may set, and only for the cluster that was
//! authorized.

use http::{Method, Request};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tonic::Status;
use windrose_api::addon::{ALPHA, BETA, beta, convert};
use windrose_api::cluster::{
    AGENT_ANNOTATION_PREFIX, CLUSTER_LEASE, CLUSTER_NAME_LABEL, CLUSTER_SET_LABEL, REQUESTER_ANNOTATION,
    WINDROSE_AGENT_ANNOTATION,
};
use windrose_certs::REQUESTER_GROUPS_ANNOTATION;
use windrose_cloudevents::{Action, DataType, EventType, Subresource};

use crate::access::CallerIdentity;

const CLUSTERS: &str = "cluster.open-cluster-management.io/v1";

/// One write to the hub's API server on an agent's behalf.
#[derive(Debug, PartialEq)]
pub(crate) struct HubWrite {
    method: Method,
    path: String,
    body: Value,
}

impl HubWrite {
    /// Builds the write that an agent's event asks for. Refuses an object of another cluster, and any other event type.
    pub(crate) fn of(
        kind: EventType,
        cluster: &str,
        identity: &CallerIdentity,
        mut object: Value,
    ) -> Result<Self, Status> {
        check_belongs_to(kind.data, cluster, &object)?;
        if kind.data == DataType::BetaAddons {
            object["kind"] = "ManagedClusterAddOn".into();
            object["apiVersion"] = BETA.into();
            beta::ManagedClusterAddOn::deserialize(&object)
                .map_err(|why| Status::invalid_argument(why.to_string()))?;
            object = convert(object, ALPHA).map_err(Status::invalid_argument)?;
        }
        let metadata = &object["metadata"];
        let spec = &object["spec"];
        let name = metadata["name"].as_str().unwrap_or_default();
        let annotations = |is_allowed: &dyn Fn(&str) -> bool| {
            let all = metadata["annotations"].as_object().into_iter().flatten();
            all.filter(|(key, _)| is_allowed(key))
                .map(|(key, value)| (key.clone(), value.clone()))
                .collect::<Map<_, _>>()
        };
        let status = |api_version: &str, kind: &str| {
            let metadata = json!({"name": name, "resourceVersion": metadata["resourceVersion"]});
            json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "status": object["status"]})
        };
        let clusters = format!("/apis/{CLUSTERS}/managedclusters");
        let events = format!("/apis/events.k8s.io/v1/namespaces/{cluster}/events");
        let urls = json!({"managedClusterClientConfigs": spec["managedClusterClientConfigs"]});
        let (method, path, body) = match (kind.data, kind.part, kind.action) {
            (DataType::Clusters, Subresource::Spec, Action::Create) => {
                let kept = annotations(&|key| {
                    key.starts_with(AGENT_ANNOTATION_PREFIX) || key == WINDROSE_AGENT_ANNOTATION
                });
                let labels =
                    cluster_set_of(&object).map(|cluster_set| json!({CLUSTER_SET_LABEL: cluster_set}));
                let metadata = json!({"name": name, "labels": labels, "annotations": kept});
                let body = json!({
                    "apiVersion": CLUSTERS, "kind": "ManagedCluster", "metadata": metadata, "spec": urls,
                });
                (Method::POST, clusters, body)
            }
            (DataType::Clusters, Subresource::Spec, Action::Update) => {
                let kept = annotations(&|key| key.starts_with(AGENT_ANNOTATION_PREFIX));
                let metadata = json!({"resourceVersion": metadata["resourceVersion"], "annotations": kept});
                (Method::PATCH, format!("{clusters}/{name}"), json!({"metadata": metadata, "spec": urls}))
            }
            (DataType::Clusters, Subresource::Status, Action::Update) => {
                (Method::PUT, format!("{clusters}/{name}/status"), status(CLUSTERS, "ManagedCluster"))
            }
            (DataType::SigningRequests, Subresource::Spec, Action::Create) => {
                let mut kept = annotations(&|key| key == WINDROSE_AGENT_ANNOTATION);
                kept.insert(REQUESTER_ANNOTATION.to_owned(), identity.user.clone().into());
                kept.insert(
                    REQUESTER_GROUPS_ANNOTATION.to_owned(),
                    json!(identity.groups).to_string().into(),
                );
                let metadata = json!({"name": name, "labels": metadata["labels"], "annotations": kept});
                let path = "/apis/certificates.k8s.io/v1/certificatesigningrequests".to_owned();
                (Method::POST, path, json!({"metadata": metadata, "spec": spec}))
            }
            (DataType::Leases, Subresource::Spec, Action::Update) => {
                let path = format!("/apis/coordination.k8s.io/v1/namespaces/{cluster}/leases/{name}");
                (Method::PATCH, path, json!({"spec": {"renewTime": spec["renewTime"]}}))
            }
            (DataType::Events, Subresource::Spec, Action::Create) => {
                let mut event = object.clone();
                event["metadata"] = json!({"name": name});
                (Method::POST, events, event)
            }
            (DataType::Events, Subresource::Spec, Action::Update) => {
                (Method::PATCH, format!("{events}/{name}"), json!({"series": object["series"]}))
            }
            (DataType::Addons | DataType::BetaAddons, Subresource::Status, Action::Update) => {
                let path = format!("/apis/{ALPHA}/namespaces/{cluster}/managedclusteraddons/{name}/status");
                (Method::PUT, path, status(ALPHA, "ManagedClusterAddOn"))
            }
            (DataType::Tokens, Subresource::Spec, Action::Create) => {
                let spec =
                    json!({"audiences": spec["audiences"], "expirationSeconds": spec["expirationSeconds"]});
                let path = format!("/api/v1/namespaces/{cluster}/serviceaccounts/{name}/token");
                (Method::POST, path, json!({"spec": spec}))
            }
            _ => return Err(unsupported(kind)),
        };
        Ok(Self { method, path, body })
    }

    /// The cluster set that this write would put a new cluster in.
    pub(crate) fn joined_cluster_set(&self) -> Option<&str> {
        cluster_set_of(&self.body).filter(|_| self.body["kind"] == "ManagedCluster")
    }

    pub(crate) async fn send(self, client: &kube::Client) -> kube::Result<Value> {
        let is_patch = self.method == Method::PATCH;
        let request = Request::builder()
            .method(self.method)
            .uri(self.path)
            .header(
                "content-type",
                if is_patch { "application/merge-patch+json" } else { "application/json" },
            )
            .body(self.body.to_string().into_bytes());
        client.request(request.map_err(kube::Error::HttpError)?).await
    }
}

pub(crate) fn unsupported(kind: EventType) -> Status {
    Status::invalid_argument(format!("an agent cannot send {kind}"))
}

/// Whether the name is safe to use as one segment of a URL path.
pub(crate) fn is_valid_name(name: &str) -> bool {
    name.len() <= 253
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._:".contains(&byte))
}

fn cluster_set_of(cluster: &Value) -> Option<&str> {
    cluster["metadata"]["labels"][CLUSTER_SET_LABEL].as_str()
}

/// Refuses an object that is not the cluster's own.
fn check_belongs_to(data: DataType, cluster: &str, object: &Value) -> Result<(), Status> {
    let metadata = &object["metadata"];
    let name = metadata["name"].as_str().filter(|name| is_valid_name(name));
    let name = name.ok_or_else(|| Status::invalid_argument("the object has no valid metadata.name"))?;
    let is_own = match data {
        DataType::Clusters => name == cluster,
        DataType::SigningRequests => metadata["labels"][CLUSTER_NAME_LABEL] == cluster,
        DataType::Leases => metadata["namespace"] == cluster && name == CLUSTER_LEASE,
        _ => metadata["namespace"] == cluster,
    };
    match is_own {
        true => Ok(()),
        false => Err(Status::permission_denied(format!("{name} does not belong to the cluster {cluster}"))),
    }
}

#[cfg(test)]
mod tests {
    use tonic::Code;

    use super::*;

    fn write(kind: EventType, object: Value) -> Result<HubWrite, Code> {
        HubWrite::of(kind, "a", &CallerIdentity::new("me".into(), vec!["g".into()]), object)
            .map_err(|status| status.code())
    }

    #[test]
    fn an_object_of_another_cluster_is_refused_whatever_its_kind() {
        let create = Action::Create;
        let update = Action::Update;
        for (kind, name) in [
            (DataType::Clusters.spec(create), None),
            (DataType::Clusters.spec(update), None),
            (DataType::Clusters.status(update), None),
            (DataType::SigningRequests.spec(create), Some("x")),
            (DataType::Leases.spec(update), Some(CLUSTER_LEASE)),
            (DataType::Events.spec(create), Some("x")),
            (DataType::Events.spec(update), Some("x")),
            (DataType::Addons.status(update), Some("x")),
            (DataType::BetaAddons.status(update), Some("x")),
            (DataType::Tokens.spec(create), Some("x")),
        ] {
            let of = |cluster, name: Option<&str>| {
                let labels = json!({CLUSTER_NAME_LABEL: cluster});
                let name = name.unwrap_or(cluster);
                json!({"metadata": {"name": name, "namespace": cluster, "labels": labels}, "spec": {}})
            };
            assert_eq!(write(kind, of("a", name)).err(), None, "{kind}");
            assert_eq!(write(kind, of("b", name)), Err(Code::PermissionDenied), "{kind}");
            assert_eq!(write(kind, of("a", Some("../../b/x"))), Err(Code::InvalidArgument), "{kind}");
            assert_eq!(write(kind, json!([])), Err(Code::InvalidArgument), "{kind}");
        }
    }

    #[test]
    fn an_agent_neither_accepts_nor_labels_its_cluster_nor_names_the_requester() {
        let annotations = json!({"agent.open-cluster-management.io/x": "1", REQUESTER_ANNOTATION: "admin"});
        let object = json!({
            "metadata":
                {"name": "a", "labels": {"env": "prod", CLUSTER_NAME_LABEL: "a"}, "annotations": annotations},
            "spec": {"hubAcceptsClient": true, "taints": [], "leaseDurationSeconds": 9},
        });
        for action in [Action::Create, Action::Update] {
            let body = write(DataType::Clusters.spec(action), object.clone()).unwrap().body;
            assert_eq!(body["spec"], json!({"managedClusterClientConfigs": null}));
            assert_eq!(body["metadata"]["annotations"], json!({"agent.open-cluster-management.io/x": "1"}));
            assert!(body["metadata"]["labels"].is_null());
        }
        let body = write(DataType::SigningRequests.spec(Action::Create), object).unwrap().body;
        let expected = json!({REQUESTER_ANNOTATION: "me", REQUESTER_GROUPS_ANNOTATION: r#"["g"]"#});
        assert_eq!(body["metadata"]["annotations"], expected);
    }

    #[test]
    fn nothing_else_is_written() {
        let metadata = |name| json!({"name": name, "namespace": "a", "labels": {CLUSTER_NAME_LABEL: "a"}});
        for (kind, name, code) in [
            (DataType::Clusters.spec(Action::Delete), "a", Code::InvalidArgument),
            (DataType::SigningRequests.spec(Action::Update), "a", Code::InvalidArgument),
            (DataType::SigningRequests.status(Action::Update), "a", Code::InvalidArgument),
            (DataType::Leases.spec(Action::Create), CLUSTER_LEASE, Code::InvalidArgument),
            (DataType::Leases.spec(Action::Update), "another", Code::PermissionDenied),
            (DataType::Addons.spec(Action::Update), "a", Code::InvalidArgument),
        ] {
            assert_eq!(write(kind, json!({"metadata": metadata(name)})), Err(code), "{kind}");
        }
    }
}
