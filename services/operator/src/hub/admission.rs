//! Turns admission on, and makes sure of it by dry runs.

use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use kube::api::{DynamicObject, PostParams};
use kube::{Api, Client, Resource};
use serde_json::{Value, json};
use windrose_api::cluster::ManagedCluster;
use windrose_api::operator::APPLIED;
use windrose_api::work::ManifestWork;
use windrose_controller::plain;
use windrose_install::hub::Part;
use windrose_takeover::INSTALLED;

use super::Pass;
use crate::health::Replicas;
use crate::installation::{Halt, Step};
use crate::untyped::kind;

const PROBE: &str = "windrose-admission-probe";

impl Pass<'_> {
    pub(super) async fn enforce_admission(&mut self, ca: &str) -> Step {
        let webhook = Part::WEBHOOK.name();
        let is_up = Replicas::on(&self.sites.home, &webhook).is_some_and(|replicas| replicas.available > 0);
        let target = self.sites.served();
        let mut changed = target.apply(self.hub.policies()).await?;
        // They fail closed, so they come after the webhook. Once there, they must follow the bundle.
        if !is_up && target.all::<ValidatingWebhookConfiguration>().next().is_none() {
            return Err(Halt::Waits(format!("a pod of the Deployment {webhook} to be available")));
        }
        changed |= target.apply(self.hub.webhooks(ca)).await?;
        let applied = self.record.status.conditions.current(APPLIED, self.record.generation());
        if changed || applied.is_none_or(|condition| condition.message != INSTALLED) {
            probe(&target.client, self.hub.namespace).await.map_err(Halt::Waits)?;
        }
        Ok(())
    }
}

/// The error says what is still lacking.
async fn probe(hub: &Client, namespace: &str) -> Result<(), String> {
    let tainted = json!({"taints": [{"key": PROBE, "effect": "NoSelect"}]});
    let defaulted = dry_run::<ManagedCluster>(hub, json!({"generateName": PROBE}), tainted).await;
    let defaulted = defaulted.map_err(|why| format!("the API server to reach the webhook: {why}"))?;
    if defaulted["spec"]["taints"][0]["timeAdded"].is_null() {
        return Err("the API server to ask the mutating webhook".to_owned());
    }
    let misnamed = dry_run::<ManagedCluster>(hub, json!({"name": "not.valid"}), json!({})).await;
    expect_refusal(misnamed, "ValidatingAdmissionPolicy", "enforce the admission policies")?;
    // During a migration Open Cluster Management's webhook is asked too, and the API server reports whichever
    // refusal comes first. Only ours refuses a hook that lacks its annotation.
    let manifest = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": PROBE}});
    let spec = json!({"workload": {"manifests": [manifest]}, "lifecycle": {"hooks": [manifest]}});
    let invalid = dry_run::<ManifestWork>(hub, json!({"namespace": namespace, "name": PROBE}), spec).await;
    expect_refusal(invalid, "windrose.dev\" denied", "ask the validating webhook")
}

fn expect_refusal(outcome: Result<Value, String>, expected_text: &str, action: &str) -> Result<(), String> {
    match outcome {
        Err(refusal) if refusal.contains(expected_text) => Ok(()),
        Err(other) => Err(format!("the API server to {action}: {other}")),
        Ok(_) => Err(format!("the API server to {action}")),
    }
}

async fn dry_run<K: Resource<DynamicType = ()>>(
    hub: &Client,
    metadata: Value,
    spec: Value,
) -> Result<Value, String> {
    let mut object = DynamicObject::new("", &kind::<K>()).data(json!({"spec": spec}));
    object.metadata = serde_json::from_value(metadata).map_err(|error| error.to_string())?;
    let api = match &object.metadata.namespace {
        Some(namespace) => Api::namespaced_with(hub.clone(), namespace, &kind::<K>()),
        None => Api::all_with(hub.clone(), &kind::<K>()),
    };
    let created = api.create(&PostParams { dry_run: true, field_manager: None }, &object).await;
    created.map(|created: DynamicObject| created.data).map_err(|error| format!("{:#}", plain(error)))
}
