//! The changes to the pods of an add-on's Deployments and DaemonSets.

use serde_json::{Value, json};
use windrose_api::addon::{AddOnDeploymentConfigSpec, ImageMirror, ProxyConfig, secret_name};
use windrose_api::cluster::CLIENT_SIGNER;

use super::{WorkloadKind, text};

const PROXY_CA_FILE: &str = "ca-bundle.crt";
const PROXY_CA_FOLDER: &str = "/managed/proxy-ca";

/// The variables, volumes, image mirrors, node placement and resources to set in each pod template.
pub(super) struct PodOverrides<'a> {
    env: Vec<Value>,
    volumes: Vec<Value>,
    mounts: Vec<Value>,
    mirrors: &'a [ImageMirror],
    settings: &'a AddOnDeploymentConfigSpec,
}

impl<'a> PodOverrides<'a> {
    pub(super) fn new(settings: &'a AddOnDeploymentConfigSpec, mirrors: &'a [ImageMirror]) -> Self {
        Self { env: Vec::new(), volumes: Vec::new(), mounts: Vec::new(), mirrors, settings }
    }

    pub(super) fn set_env(&mut self, name: &str, value: &str) {
        self.env.push(json!({"name": name, "value": value}));
    }

    pub(super) fn mount_credentials(&mut self, addon: &str, signer: &str) {
        let (name, folder) = match signer {
            CLIENT_SIGNER => ("hub-kubeconfig".to_owned(), "hub-kubeconfig".to_owned()),
            _ => (format!("cert-{}", signer.replace(['/', '.'], "-")), signer.replace('/', "-")),
        };
        self.mounts.push(json!({"name": name, "mountPath": format!("/managed/{folder}")}));
        self.volumes.push(json!({"name": name, "secret": {"secretName": secret_name(addon, signer)}}));
    }

    /// Returns the ConfigMap that holds the proxy's CA bundle, if there is one.
    pub(super) fn use_proxy(&mut self, addon: &str, namespace: &str, proxy: &ProxyConfig) -> Option<Value> {
        let addresses = [
            ("HTTP_PROXY", &proxy.http_proxy),
            ("HTTPS_PROXY", &proxy.https_proxy),
            ("NO_PROXY", &proxy.no_proxy),
        ];
        let before = self.env.len();
        for (name, address) in addresses {
            if let Some(address) = address.as_deref().filter(|address| !address.is_empty()) {
                self.set_env(name, address);
                self.set_env(&name.to_lowercase(), address);
            }
        }
        let bundle = proxy.ca_bundle.as_ref().filter(|bundle| !bundle.0.is_empty())?;
        let name = format!("{addon}-proxy-ca");
        if self.env.len() > before {
            self.set_env("CA_BUNDLE_FILE_PATH", &format!("{PROXY_CA_FOLDER}/{PROXY_CA_FILE}"));
            self.mounts.push(json!({"name": "proxy-ca-bundle", "mountPath": PROXY_CA_FOLDER}));
            self.volumes.push(json!({"name": "proxy-ca-bundle", "configMap": {"name": name}}));
        }
        Some(
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "namespace": namespace},
                    "data": {PROXY_CA_FILE: String::from_utf8_lossy(&bundle.0)}}),
        )
    }

    pub(super) fn apply(&self, manifest: &mut Value) {
        let Some(workload @ (WorkloadKind::Deployment | WorkloadKind::DaemonSet)) =
            WorkloadKind::of(manifest)
        else {
            return;
        };
        let name = text(manifest, "/metadata/name").to_owned();
        let Some(Value::Object(pod)) = manifest.pointer_mut("/spec/template/spec") else { return };
        append(pod, "volumes", &self.volumes);
        if let Some(Value::Object(placement)) =
            self.settings.node_placement.as_ref().map(|placement| json!(placement))
        {
            // A selector replaces the tolerations even where it comes with none.
            if placement.contains_key("nodeSelector") {
                pod.remove("tolerations");
            }
            pod.extend(placement);
        }
        let containers = pod.get_mut("containers").and_then(Value::as_array_mut).into_iter().flatten();
        for container in containers.filter_map(Value::as_object_mut) {
            // The template's own variable of that name stays, since a later one may refer to it.
            let own = container.get("env").and_then(Value::as_array).cloned().unwrap_or_default();
            container.extend(
                (!self.env.is_empty()).then(|| ("env".to_owned(), [own, self.env.clone()].concat().into())),
            );
            append(container, "volumeMounts", &self.mounts);
            if let Some(Value::String(image)) = container.get_mut("image")
                && let Some(mirrored) = self.mirrors.iter().rev().find_map(|mirror| mirrored(image, mirror))
            {
                *image = mirrored;
            }
            let id = [
                workload.resource(),
                &name,
                container.get("name").and_then(Value::as_str).unwrap_or_default(),
            ];
            let mut requirements = self.settings.resource_requirements.iter();
            let matches = |pattern: &str| {
                pattern.splitn(3, ':').zip(id).all(|(wanted, part)| wanted == "*" || wanted == part)
            };
            if let Some(requirement) = requirements.rfind(|requirement| matches(&requirement.container_id)) {
                container.insert("resources".to_owned(), json!(requirement.resources));
            }
        }
    }
}

/// An addition replaces the template's entry of the same name or mount path, since Kubernetes rejects duplicates.
fn append(fields: &mut serde_json::Map<String, Value>, list: &str, additions: &[Value]) {
    if additions.is_empty() {
        return;
    }
    let mut entries = fields.get(list).and_then(Value::as_array).cloned().unwrap_or_default();
    for addition in additions {
        entries.retain(|entry| ["name", "mountPath"].iter().any(|key| entry[key] != addition[key]));
        entries.push(addition.clone());
    }
    fields.insert(list.to_owned(), entries.into());
}

fn mirrored(image: &str, ImageMirror { source, mirror }: &ImageMirror) -> Option<String> {
    let source = source.trim_end_matches('/');
    let mirror = mirror.trim_end_matches('/');
    let last_segment = image.rsplit('/').next()?;
    match (source, mirror) {
        ("", "") => Some(last_segment.to_owned()),
        ("", _) => Some(format!("{mirror}/{last_segment}")),
        _ => Some(format!("{mirror}{}", image.strip_prefix(source)?)),
    }
}
