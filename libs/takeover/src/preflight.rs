//! Refuses an installation that cannot be taken over safely, before anything is changed.

use kube::ResourceExt;
use windrose_api::HubService;
use windrose_api::operator::{AuthType, ClusterManager, FeatureGateMode, Klusterlet};
use windrose_install::agent::AgentInstallation;
use windrose_install::hub::HubInstallation;

const DELETED: &str = "it is being deleted";
const HOSTED: &str = "it is hosted, and only what runs on its own cluster can be taken over";

pub(super) fn hub_refusal(manager: &ClusterManager, has_replica_sets: bool) -> Option<&'static str> {
    let name = manager.name_any();
    let hub = HubInstallation::new(&name, &manager.spec);
    // Unlike Windrose, Open Cluster Management has replica sets off by default.
    let mut gates = manager.spec.work_configuration.feature_gates.iter();
    let were_on =
        gates.any(|gate| gate.feature == "ManifestWorkReplicaSet" && gate.mode == FeatureGateMode::Enable);
    let reasons = [
        (manager.metadata.deletion_timestamp.is_some(), DELETED),
        (hub.is_hosted(), HOSTED),
        (hub.has_driver(AuthType::AwsIrsa), "its agents join by the driver awsirsa, which Windrose lacks"),
        (
            hub.has_driver(AuthType::Grpc),
            "its agents join by the driver grpc, and Windrose's broker would have another address",
        ),
        (
            hub.needs_work_driver_secret(),
            "under its workDriver the works are not on the hub, and so cannot be adopted",
        ),
        (
            has_replica_sets && !were_on && hub.components().contains(&HubService::Fanout),
            "it has ManifestWorkReplicaSets while their feature gate is off, and Windrose would roll them out; \
             delete them, or enable the feature gate ManifestWorkReplicaSet",
        ),
    ];
    reasons.into_iter().find_map(|(applies, reason)| applies.then_some(reason))
}

pub(super) fn agent_refusal(klusterlet: &Klusterlet) -> Option<&'static str> {
    let name = klusterlet.name_any();
    let agent = AgentInstallation::new(&name, &klusterlet.spec);
    let deleted = klusterlet.metadata.deletion_timestamp.is_some().then_some(DELETED);
    deleted.or(agent.is_hosted().then_some(HOSTED)).or_else(|| agent.validation_error())
}
