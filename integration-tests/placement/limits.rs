//! One team's placement cannot take the service down for the others.

use rustix::process::{Pid, Resource, Rlimit, prlimit};
use windrose_api::{HubService, crds};
use windrose_rbac::ServiceIdentity;
use windrose_sandbox::{Controllers, ProcessGroup};

use super::*;

/// Compiling all of these expressions takes several times as much.
const MEMORY_LIMIT: u64 = 256 << 20;

#[tokio::test]
async fn thousands_of_regular_expressions_are_refused_within_a_memory_limit() {
    let process_group = ProcessGroup::new().unwrap();
    let hub = ControlPlane::start(&process_group, "hub", &crds::hub(), Controllers::None).await.unwrap();
    let service = faults::serve(
        &process_group,
        &hub,
        "limited",
        &ServiceIdentity::of_service(HubService::Placement, "windrose-system"),
    )
    .await;
    let limit = Rlimit { current: Some(MEMORY_LIMIT), maximum: Some(MEMORY_LIMIT) };
    prlimit(Pid::from_raw(service.pid().try_into().unwrap()), Resource::Data, limit).unwrap();

    let fleet = Fleet::new(&hub, "limited", 2).await;
    let expressions =
        (0..3000).map(|number| format!(r"managedCluster.metadata.name.matches('\\pL{{20}}{number}')"));
    let selector = json!({"celSelector": {"celExpressions": expressions.collect::<Vec<_>>()}});
    let greedy =
        TestPlacement::new(&fleet, "greedy", json!({"predicates": [{"requiredClusterSelector": selector}]}))
            .await;
    greedy.until_condition("PlacementMisconfigured", "True").await;
    TestPlacement::new(&fleet, "modest", json!({})).await.reaches("1 2").await;
    assert_eq!(service.exit_status(), None);
}
