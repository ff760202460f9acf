//! Applies the admission policies and webhooks, and checks with dry runs that they are enforced.

use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use kube::api::{DynamicObject, PostParams};
use kube::{Api, Client, Resource};
use serde_json::{Value, json};
use windrose_api::HubService;
use windrose_api::cluster::ManagedCluster;
use windrose_api::operator::APPLIED;
use windrose_api::work::ManifestWork;
use windrose_controller::simplify_api_error;
use windrose_takeover::INSTALLED_MESSAGE;

use super::HubReconciler;
use crate::health::DeploymentReplicas;
use crate::installation::{StageError, StageResult};
use crate::untyped::kind;

const PROBE: &str = "windrose-admission-probe";

impl HubReconciler<'_> {
    pub(super) async fn enforce_admission(&mut self, ca: &str) -> StageResult {
        let webhook = HubService::Webhook.object_name();
        let is_up = DeploymentReplicas::find(&self.targets.local, &webhook)
            .is_some_and(|replicas| replicas.available > 0);
        let target = self.targets.served();
        let mut changed = target.apply(self.hub.policies()).await?;
        // The webhook configurations fail closed, so they are first applied once a webhook pod is up. After that they
        // are always applied, to keep their CA bundle current.
        if !is_up && target.objects_of::<ValidatingWebhookConfiguration>().next().is_none() {
            return Err(StageError::Waiting(format!("a pod of the Deployment {webhook} to be available")));
        }
        changed |= target.apply(self.hub.webhooks(ca)).await?;
        let applied = self.installation.status.conditions.current(APPLIED, self.installation.generation());
        if changed || applied.is_none_or(|condition| condition.message != INSTALLED_MESSAGE) {
            probe(&target.client, self.hub.namespace).await.map_err(StageError::Waiting)?;
        }
        Ok(())
    }
}

/// The error says what to wait for, as in [`StageError::Waiting`].
async fn probe(hub: &Client, namespace: &str) -> Result<(), String> {
    let tainted = json!({"taints": [{"key": PROBE, "effect": "NoSelect"}]});
    let defaulted = dry_run::<ManagedCluster>(hub, json!({"generateName": PROBE}), tainted).await;
    let defaulted = defaulted.map_err(|why| format!("the API server to reach the webhook: {why}"))?;
    if defaulted["spec"]["taints"][0]["timeAdded"].is_null() {
        return Err("the API server to ask the mutating webhook".to_owned());
    }
    let misnamed = dry_run::<ManagedCluster>(hub, json!({"name": "not.valid"}), json!({})).await;
    expect_refusal(misnamed, "ValidatingAdmissionPolicy", "enforce the admission policies")?;
    // During a takeover Open Cluster Management's webhook is called too, and the API server reports whichever rejection
    // comes first. Only Windrose's rejects a hook that lacks its annotation.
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
    created
        .map(|created: DynamicObject| created.data)
        .map_err(|error| format!("{:#}", simplify_api_error(error)))
}
