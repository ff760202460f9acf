//! The same files again write nothing, whatever the hub's API server makes of their manifests.

use serde_json::{Value, json};

use super::assert_has;
use crate::deploy::application;
use crate::support::{Cli, Rest, sandbox};

const WORK_API: &str = "/apis/work.open-cluster-management.io";

/// As charts and generators leave them.
fn sparse_manifests(name: &str) -> Vec<Value> {
    let metadata = [
        json!({"annotations": null, "labels": null}),
        json!({"annotations": {}, "labels": {}, "finalizers": []}),
        json!({"creationTimestamp": null, "generateName": "", "generation": 0}),
        json!({"annotations": {"empty": null}}),
    ];
    let manifest = |(index, mut metadata): (usize, Value)| {
        metadata["name"] = format!("{name}-{index}").into();
        metadata["namespace"] = "default".into();
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": null, "binaryData": {}})
    };
    let custom = json!({
        "apiVersion": "example.com/v1", "kind": "Widget", "metadata": {"name": name, "namespace": "default"},
        "spec": {"ratio": 1.0, "large": 1e21, "list": [null, {"key": null}], "metadata": {"labels": null}},
    });
    metadata.into_iter().enumerate().map(manifest).chain([custom]).collect()
}

/// Runs the command twice. The stored generation and annotations show any write but one of status.
async fn assert_second_run_writes_nothing(command: &str, file: &str, path: &str) {
    let sandbox = sandbox().await;
    let written = async || {
        let mut metadata = Rest::of(sandbox.hub()).get(path).await.unwrap()["metadata"].take();
        // Fanout copies the status there.
        metadata["annotations"]["windrose.dev/checkpoint"].take();
        [metadata["generation"].clone(), metadata["annotations"].clone()]
    };
    assert_has(&Cli(sandbox).run(command, file).await.unwrap(), &["created"]);
    let before = written().await;
    let said = Cli(sandbox).run(command, file).await.unwrap();
    assert!(said.contains("unchanged") && !said.contains("updated"), "{said}");
    assert_eq!(written().await, before);
}

#[tokio::test]
async fn an_app_with_empty_fields_is_unchanged() {
    let file: String = sparse_manifests("sparse-app").iter().map(|object| format!("{object}\n")).collect();
    let path = format!("{WORK_API}/v1alpha1/namespaces/default/manifestworkreplicasets/sparse-app");
    assert_second_run_writes_nothing("deploy sparse-app -f - -l sparse=yes --no-wait", &file, &path).await;
    Cli(sandbox().await).ok("delete app sparse-app").await;
}

#[tokio::test]
async fn a_replica_set_with_empty_fields_is_unchanged() {
    let file = application("sparse-set", &sparse_manifests("sparse-set"));
    let path = format!("{WORK_API}/v1alpha1/namespaces/default/manifestworkreplicasets/sparse-set");
    assert_second_run_writes_nothing("apply -f -", &file, &path).await;
    Cli(sandbox().await).run("delete -f -", &file).await.unwrap();
}

#[tokio::test]
async fn a_work_with_empty_fields_is_unchanged_also_if_it_was_stored_with_them() {
    let sandbox = sandbox().await;
    let work = |name| {
        let spec = json!({"workload": {"manifests": sparse_manifests(name)}});
        let metadata = json!({"name": name, "namespace": "default"});
        json!({"apiVersion": "work.open-cluster-management.io/v1", "kind": "ManifestWork",
               "metadata": metadata, "spec": spec})
        .to_string()
    };
    let path = format!("{WORK_API}/v1/namespaces/default/manifestworks/sparse-work");
    assert_second_run_writes_nothing("apply -f -", &work("sparse-work"), &path).await;

    let verbatim = ["apply", "--server-side", "--field-manager=windrose", "-f", "-"];
    sandbox.hub().kubectl_with_input(verbatim, &work("sparse-stored")).await.unwrap();
    assert_has(&Cli(sandbox).run("apply -f -", &work("sparse-stored")).await.unwrap(), &["unchanged"]);
    sandbox.hub().kubectl(["delete", "manifestworks", "sparse-work", "sparse-stored"]).await.unwrap();
}
