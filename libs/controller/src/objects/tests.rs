use std::convert::Infallible;

use http::Response;
use k8s_openapi::api::apps::v1::Deployment;
use kube::client::Body;

use super::*;

/// Lists Deployments from a server that answers 404 to all but these paths.
async fn list_from(responses: Vec<(&'static str, Value)>) -> Option<usize> {
    let server = tower::service_fn(move |request: Request<Body>| {
        let found = responses.iter().find(|(path, _)| *path == request.uri().path());
        let (code, body) = found.map_or((404, "not found".to_owned()), |(_, body)| (200, body.to_string()));
        let response = Response::builder().status(code).body(Body::from(body.into_bytes())).unwrap();
        std::future::ready(Ok::<_, Infallible>(response))
    });
    let objects = Objects::of::<Deployment>(&Client::new(server, "default"));
    objects.empty_if_unserved(objects.list_metadata("", "").await).await.ok().map(|all| all.len())
}

#[tokio::test]
async fn a_404_means_no_objects_only_where_discovery_lacks_the_kind() {
    let groups = |name: &str| {
        let versions = json!([{"groupVersion": format!("{name}/v1"), "version": "v1"}]);
        ("/apis", json!({"groups": [{"name": name, "versions": versions}]}))
    };
    let kinds = |name: &str| {
        let kind = json!({"name": name, "singularName": "", "kind": "K", "namespaced": true, "verbs": []});
        ("/apis/apps/v1", json!({"groupVersion": "apps/v1", "resources": [kind]}))
    };
    let listing = |items| ("/apis/apps/v1/deployments", json!({"metadata": {}, "items": items}));
    for (case, responses, expected) in [
        ("a proxy answers 404 to everything", vec![], None),
        ("the group's own server does", vec![groups("apps")], None),
        ("the kind is served", vec![groups("apps"), kinds("deployments")], None),
        ("the group is not served", vec![groups("batch")], Some(0)),
        ("the kind is not served", vec![groups("apps"), kinds("daemonsets")], Some(0)),
        ("there are none", vec![listing(Value::Null)], Some(0)),
        ("there is one", vec![listing(json!([{"metadata": {"name": "a"}}]))], Some(1)),
    ] {
        assert_eq!(list_from(responses).await, expected, "{case}");
    }
}
