use serde_json::{Value, json};
use windrose_install::agent;
use windrose_install::operator::InstallKind;

use super::*;

const OCM: &str = "open-cluster-management";

fn deployment(namespace: &str, name: &str) -> Deployment {
    serde_json::from_value(json!({
        "metadata": {"namespace": namespace, "name": name, "uid": name},
        "spec": {"replicas": 1, "selector": {"matchLabels": {"app": name}}, "template": {}},
        "status": {"replicas": 1, "updatedReplicas": 1, "availableReplicas": 1},
    }))
    .unwrap()
}

fn pod(namespace: &str, app: &str) -> Pod {
    let metadata = json!({"namespace": namespace, "name": format!("{app}-1"), "labels": {"app": app}});
    serde_json::from_value(json!({"metadata": metadata})).unwrap()
}

/// A cluster on which Open Cluster Management is installed.
fn installed(install_kind: InstallKind, spec: &Value) -> ClusterSnapshot {
    let name = install_kind.ocm_operator().1;
    let resource = json!([{"metadata": {"name": name, "generation": 1}, "spec": spec}]);
    let (installations, ocm_deployments) = match install_kind {
        InstallKind::Hub => (
            Installations::Hubs(serde_json::from_value(resource).unwrap()),
            [OcmDeployment::hub_controllers, OcmDeployment::hub_webhooks]
                .map(|deployments_of| deployments_of(name, hub::NAMESPACE))
                .concat(),
        ),
        InstallKind::Agent => (
            Installations::Agents(serde_json::from_value(resource).unwrap()),
            OcmDeployment::agents(name, agent::NAMESPACE)[..2].to_vec(),
        ),
    };
    let mut workloads = ObservedWorkloads::default();
    for ocm_deployment in ocm_deployments.into_iter().chain([OcmDeployment::new(OCM, name)]) {
        workloads.deployments.push(deployment(&ocm_deployment.namespace, &ocm_deployment.name));
        workloads
            .pods
            .push(pod(&ocm_deployment.namespace, ocm_deployment.app.unwrap_or(&ocm_deployment.name)));
    }
    let webhooks = MUTATING_WEBHOOKS.into_iter().chain(VALIDATING_WEBHOOKS).map(String::from).collect();
    let mut snapshot = ClusterSnapshot { installations, workloads, webhooks, has_replica_sets: false };
    set_status(&mut snapshot, "True", "Applied", "Components of cluster manager are applied");
    snapshot
}

fn set_status(snapshot: &mut ClusterSnapshot, applied: &str, reason: &str, message: &str) {
    let states = [
        ("Applied", applied),
        ("Available", "True"),
        ("Progressing", "False"),
        ("HubConnectionDegraded", "False"),
    ];
    let conditions = states.map(|(r#type, status)| {
        let at = "2026-01-01T00:00:00Z";
        json!({"type": r#type, "status": status, "reason": reason, "message": message,
               "observedGeneration": 1, "lastTransitionTime": at})
    });
    let status = serde_json::from_value(json!({"conditions": conditions})).unwrap();
    match &mut snapshot.installations {
        Installations::Hubs(all) => all[0].status = status,
        Installations::Agents(all) => all[0].status = status,
    }
}

fn perform(snapshot: &mut ClusterSnapshot, action: &TakeoverAction) {
    let deployments = &mut snapshot.workloads.deployments;
    match action {
        TakeoverAction::Stop { deployment, .. } => {
            let found = deployments.iter_mut().find(|live| live.name_any() == deployment.name);
            found.unwrap().spec.as_mut().unwrap().replicas = Some(0);
        }
        TakeoverAction::Delete { uid, .. } => {
            deployments.retain(|deployment| deployment.uid().as_ref() != Some(uid));
        }
        TakeoverAction::DeleteMutatingWebhooks(name) | TakeoverAction::DeleteValidatingWebhooks(name) => {
            assert!(snapshot.webhooks.remove(*name));
        }
        TakeoverAction::ApplyOperator(install_kind) => {
            deployments.push(deployment(&install_kind.operator_name(), &install_kind.operator_name()));
        }
    }
}

/// Plans afresh after every single write, as a run that is interrupted there would.
fn run_takeover(mut snapshot: ClusterSnapshot) -> Vec<&'static str> {
    let planned: Vec<_> = plan(&snapshot, None).unwrap().into_iter().flat_map(|step| step.actions).collect();
    let mut titles = Vec::new();
    let mut done = Vec::new();
    while let Some(step) = plan(&snapshot, None).unwrap().into_iter().next() {
        if let Some(action) = step.actions.first() {
            perform(&mut snapshot, action);
            done.push(action.clone());
        } else if let Some(index) = snapshot
            .workloads
            .pods
            .iter()
            .position(|pod| step.pending.contains(&format!("/{} ", pod.name_any())))
        {
            snapshot.workloads.pods.remove(index);
        } else if step.title.ends_with("services") || step.title.ends_with("agent") {
            set_status(&mut snapshot, "True", "Applied", INSTALLED_MESSAGE);
        } else {
            set_status(&mut snapshot, "False", AWAITING_TAKEOVER, "");
        }
        titles.push(step.title);
        assert!(titles.len() < 50, "{titles:?}");
    }
    assert_eq!((done, snapshot.workloads.pods.len()), (planned, 0));
    titles.dedup();
    titles
}

#[test]
fn a_takeover_keeps_its_order_and_its_dry_run_wherever_it_is_interrupted() {
    let first = ["Stop OCM's operator", "Start Windrose's operator"];
    let hub = [
        "Start Windrose's webhook, and point admission and conversion at it",
        "Turn OCM's admission off",
        "Stop OCM's controllers",
        "Start Windrose's services",
        "Stop OCM's webhooks",
    ];
    let agent = ["Install the agent's CRDs and RBAC", "Stop OCM's agent", "Start Windrose's agent"];
    assert_eq!(run_takeover(installed(InstallKind::Hub, &json!({}))), [&first[..], &hub].concat());
    assert_eq!(run_takeover(installed(InstallKind::Agent, &json!({}))), [&first[..], &agent].concat());
}

#[test]
fn nothing_that_serves_is_stopped_while_the_operator_is_stuck_or_has_another_image() {
    for install_kind in [InstallKind::Hub, InstallKind::Agent] {
        let mut snapshot = installed(install_kind, &json!({}));
        for step in &plan(&snapshot, None).unwrap()[..2] {
            perform(&mut snapshot, &step.actions[0]);
        }
        snapshot.workloads.pods.pop();
        set_status(&mut snapshot, "False", "CRDApplyFailed", "The stage crds failed");
        let step = plan(&snapshot, None).unwrap().remove(0);
        assert_eq!((step.actions, step.pending.as_str()), (vec![], "The stage crds failed"));
        assert_eq!(
            plan(&snapshot, Some("other")).unwrap()[0].actions,
            [TakeoverAction::ApplyOperator(install_kind)]
        );
    }
}

#[test]
fn what_would_come_to_harm_is_refused() {
    let driver = |name| json!({"registrationConfiguration": {"registrationDrivers": [{"authType": name}]}});
    let gates = |name| json!([{"feature": name, "mode": "Enable"}]);
    for (install_kind, spec, reason) in [
        (InstallKind::Hub, json!({"deployOption": {"mode": "Hosted"}}), "it is hosted"),
        (InstallKind::Hub, driver("grpc"), "another address"),
        (InstallKind::Hub, driver("awsirsa"), "awsirsa"),
        (
            InstallKind::Hub,
            json!({"workConfiguration": {"workDriver": "mqtt", "featureGates": gates("CloudEventsDrivers")}}),
            "cannot be adopted",
        ),
        (InstallKind::Hub, json!({}), "would roll them out"),
        (InstallKind::Agent, json!({"deployOption": {"mode": "SingletonHosted"}}), "it is hosted"),
        (
            InstallKind::Agent,
            json!({"registrationConfiguration": {"registrationDriver": {"authType": "awsirsa"}}}),
            "only csr and grpc",
        ),
    ] {
        let refusal =
            plan(&ClusterSnapshot { has_replica_sets: true, ..installed(install_kind, &spec) }, None)
                .unwrap_err();
        assert!(refusal.contains(reason), "{spec}: {refusal}");
    }
    let spec = json!({"workConfiguration": {"featureGates": gates("ManifestWorkReplicaSet")}});
    let mut snapshot = ClusterSnapshot { has_replica_sets: true, ..installed(InstallKind::Hub, &spec) };
    assert_eq!(plan(&snapshot, None).unwrap().len(), 7);
    snapshot.workloads.deployments.pop();
    assert!(plan(&snapshot, None).unwrap_err().contains("one that runs elsewhere"));
}

#[test]
fn an_agents_pod_is_in_the_way_until_it_has_ended_and_our_own_agent_never_is() {
    let ocm_deployments = OcmDeployment::agents("klusterlet", "n");
    let mut ours = deployment("n", "klusterlet-agent");
    ours.labels_mut().insert(PART_OF.0.into(), PART_OF.1.into());
    let pods = vec![pod("n", "klusterlet-agent"), pod("other", "klusterlet-agent")];
    let mut workloads = ObservedWorkloads { deployments: vec![ours], pods };
    assert_eq!(workloads.first_blocker(&ocm_deployments).unwrap(), "the pod n/klusterlet-agent-1");
    workloads.pods[0].status.get_or_insert_default().phase = Some("Failed".into());
    assert_eq!(workloads.first_blocker(&ocm_deployments), None);
}

#[test]
fn a_hub_that_approves_clusters_by_itself_is_warned() {
    for (mode, count) in [("Enable", 1), ("Disable", 0)] {
        let gates = json!([{"feature": "ManagedClusterAutoApproval", "mode": mode}]);
        let hub = installed(InstallKind::Hub, &json!({"registrationConfiguration": {"featureGates": gates}}));
        assert_eq!(hub.installations.warnings().len(), count);
    }
}
