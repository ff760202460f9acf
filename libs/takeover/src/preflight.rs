//! What cannot be taken over without harm. It is known before anything changes.

use kube::ResourceExt;
use windrose_api::Service;
use windrose_api::operator::{AuthType, ClusterManager, GateMode, Klusterlet};
use windrose_install::agent::Agent;
use windrose_install::hub::{Hub, Part};

const DELETED: &str = "it is being deleted";
const HOSTED: &str = "it is hosted, and only what runs on its own cluster can be taken over";

pub(super) fn of_hub(manager: &ClusterManager, has_replica_sets: bool) -> Option<&'static str> {
    let name = manager.name_any();
    let hub = Hub::new(&name, &manager.spec);
    // Unlike ours, its replica sets are off unless they are asked for.
    let mut gates = manager.spec.work_configuration.feature_gates.iter();
    let were_on = gates.any(|gate| gate.feature == "ManifestWorkReplicaSet" && gate.mode == GateMode::Enable);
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
            has_replica_sets && !were_on && hub.parts().contains(&Part::Service(Service::Fanout)),
            "it has ManifestWorkReplicaSets while their gate is off, and Windrose would roll them out; \
             delete them, or enable the work gate ManifestWorkReplicaSet",
        ),
    ];
    reasons.into_iter().find_map(|(applies, reason)| applies.then_some(reason))
}

pub(super) fn of_agent(klusterlet: &Klusterlet) -> Option<&'static str> {
    let name = klusterlet.name_any();
    let agent = Agent::new(&name, &klusterlet.spec);
    let deleted = klusterlet.metadata.deletion_timestamp.is_some().then_some(DELETED);
    deleted.or(agent.is_hosted().then_some(HOSTED)).or_else(|| agent.fault())
}
