//! Generates the folder `k8s/`, and tests that the committed files are up to date.

use std::fs;
use std::path::{Path, PathBuf};

use k8s_openapi::api::apps::v1::{Deployment, DeploymentSpec};
use k8s_openapi::api::core::v1::{Container, ContainerPort, EnvVar, PodSpec, PodTemplateSpec};
use kube::api::ObjectMeta;
use serde_json::{Value, json};
use windrose_api::object::{CREATED_ANNOTATION, Object, meta, namespace};
use windrose_api::operator::{ClusterManagerSpec, KlusterletSpec, ServiceType, Tracing};

use crate::operator::{IMAGE, InstallKind, cluster_manager, klusterlet};
use crate::supporting;
use crate::workload::{OTLP_VARIABLE, probe, resources, restricted_security_context, selector};

const REGENERATE: &str = "WINDROSE_WRITE_K8S=1 cargo test --workspace --lib kustomize";
const OBSERVABILITY: &str = "windrose-observability";

/// Each file's path and documents.
fn files() -> Vec<(String, Vec<Value>)> {
    let bodies = |objects: Vec<Object>| objects.into_iter().map(|object| object.body).collect::<Vec<_>>();
    let hub = vec![json!(cluster_manager(ClusterManagerSpec::default()))];
    let agent = vec![json!(klusterlet(KlusterletSpec::default()))];
    let mut files = Vec::new();
    for (install_kind, file, documents) in
        [(InstallKind::Hub, "cluster-manager.yaml", hub), (InstallKind::Agent, "klusterlet.yaml", agent)]
    {
        let folder = install_kind.short_name();
        let mut operator = bodies(install_kind.objects(IMAGE, None));
        let crd = operator.remove(0);
        // A namespace that is applied from these files counts as Windrose's: `kubectl delete` removes it too.
        operator[0]["metadata"]["annotations"] = json!({CREATED_ANNOTATION: install_kind.operator_name()});
        files.extend([
            (format!("{folder}/kustomization.yaml"), vec![kustomization(&["operator", file])]),
            (format!("{folder}/{file}"), documents),
            (
                format!("{folder}/operator/kustomization.yaml"),
                vec![kustomization(&["crd.yaml", "operator.yaml"])],
            ),
            (format!("{folder}/operator/crd.yaml"), vec![crd]),
            (format!("{folder}/operator/operator.yaml"), operator),
        ]);
    }
    let mut overlay = kustomization(&["../hub", "jaeger.yaml"]);
    overlay["patches"] = json!([{"path": "tracing.yaml"}]);
    let endpoint = format!("http://jaeger.{OBSERVABILITY}.svc:4317");
    let operator = InstallKind::Hub.operator_name();
    let container = json!({"name": "windrose", "env": [{"name": OTLP_VARIABLE, "value": endpoint}]});
    let traced_operator = json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": meta(&operator, &operator),
        "spec": {"template": {"spec": {"containers": [container]}}},
    });
    let tracing = Some(Tracing { endpoint });
    let traced = cluster_manager(ClusterManagerSpec { tracing, ..ClusterManagerSpec::default() });
    files.extend([
        ("observability/kustomization.yaml".to_owned(), vec![overlay]),
        ("observability/jaeger.yaml".to_owned(), bodies(jaeger())),
        ("observability/tracing.yaml".to_owned(), vec![json!(traced), traced_operator]),
    ]);
    files
}

fn kustomization(resources: &[&str]) -> Value {
    json!({"apiVersion": "kustomize.config.k8s.io/v1beta1", "kind": "Kustomization", "resources": resources})
}

/// One pod that keeps its traces in memory, as Jaeger does when it is given no configuration.
fn jaeger() -> Vec<Object> {
    let served = [("otlp", 4317), ("otlp-http", 4318), ("ui", 16686)];
    let admin = ("admin", 13133);
    let ports = served.into_iter().chain([admin]).map(|(name, container_port)| ContainerPort {
        name: Some(name.to_owned()),
        container_port,
        ..ContainerPort::default()
    });
    let container = Container {
        name: "jaeger".to_owned(),
        image: Some("cr.jaegertracing.io/jaegertracing/jaeger:2.20.0".to_owned()),
        // Otherwise Jaeger's traces of itself take the place of ours.
        env: Some(vec![EnvVar {
            name: "OTEL_TRACES_SAMPLER".to_owned(),
            value: Some("always_off".to_owned()),
            value_from: None,
        }]),
        ports: Some(ports.collect()),
        readiness_probe: Some(probe("/status", 5, 3)),
        resources: Some(resources(None)),
        // The image's user is a number, which satisfies `runAsNonRoot`. OpenShift assigns its own.
        security_context: Some(restricted_security_context()),
        ..Container::default()
    };
    let template = PodTemplateSpec {
        metadata: Some(ObjectMeta { labels: selector("jaeger").match_labels, ..ObjectMeta::default() }),
        spec: Some(PodSpec {
            containers: vec![container],
            automount_service_account_token: Some(false),
            enable_service_links: Some(false),
            ..PodSpec::default()
        }),
    };
    let spec = DeploymentSpec { selector: selector("jaeger"), template, ..DeploymentSpec::default() };
    vec![
        namespace(OBSERVABILITY, &[("pod-security.kubernetes.io/enforce", "restricted")]),
        Object::of(&Deployment { metadata: meta(OBSERVABILITY, "jaeger"), spec: Some(spec), status: None }),
        supporting::service(OBSERVABILITY, "jaeger", ServiceType::ClusterIP, &served),
    ]
}

fn count_files(folder: &Path) -> usize {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| if path.is_dir() { count_files(&path) } else { 1 }).sum()
}

#[test]
fn the_folder_is_what_the_code_generates() {
    let root = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../k8s");
    let files = files();
    for (name, documents) in &files {
        let documents: Vec<_> =
            documents.iter().map(|document| windrose_document::to_yaml(document).unwrap()).collect();
        let path = root.join(name);
        let text = format!("# Generated by `{REGENERATE}`.\n{}", documents.join("---\n"));
        if std::env::var_os("WINDROSE_WRITE_K8S").is_some() {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(&path, &text).unwrap();
        }
        assert!(
            fs::read_to_string(path).is_ok_and(|stored| stored == text),
            "k8s/{name} is stale: run `{REGENERATE}`"
        );
    }
    assert_eq!(count_files(&root), files.len(), "k8s/ holds a file that is not generated");
}
