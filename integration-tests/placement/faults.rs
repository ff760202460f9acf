//! Placement with a stale watch, with two replicas, and through kills. These cases run one after another on a hub of
//! their own.

use windrose_api::{HubService, crds};
use windrose_rbac::ServiceIdentity;
use windrose_sandbox::{Controllers, Process, ProcessGroup};

use super::*;
use crate::support::BINARY;

#[tokio::test]
async fn no_selected_cluster_is_lost_to_a_fault() {
    let process_group = ProcessGroup::new().unwrap();
    let hub = ControlPlane::start(&process_group, "hub", &crds::hub(), Controllers::None).await.unwrap();
    a_stale_cluster_watch_removes_nothing(&process_group, &hub).await;
    racing_and_killed_replicas_leave_no_gap(&process_group, &hub).await;
}

pub(super) async fn serve(
    process_group: &ProcessGroup,
    hub: &ControlPlane,
    name: &str,
    identity: &ServiceIdentity,
) -> Process {
    let credentials = hub.install_identity(identity).await.unwrap();
    // With no split between them, two replicas race for every placement.
    let process_spec =
        process_group.windrose(name, BINARY, ["serve", "placement", "--disable-leader-election"]).unwrap();
    let process_spec = process_spec.flag("--kubeconfig", credentials.kubeconfig());
    process_spec.flag("--listen", process_group.reserve_address().unwrap().to_string()).start().await.unwrap()
}

async fn reconciles(process: &Process) -> u64 {
    let metrics = process.admin_get("/metrics").await.unwrap();
    let counts = metrics.lines().filter(|line| line.starts_with("windrose_reconciles_total"));
    counts.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
}

async fn a_stale_cluster_watch_removes_nothing(process_group: &ProcessGroup, hub: &ControlPlane) {
    let fleet = Fleet::new(hub, "stale", 2).await;
    // Without permission to watch clusters, the service knows them as they were when it started.
    let mut identity = ServiceIdentity::of_service(HubService::Placement, "windrose-system");
    let rules = identity.cluster_wide.as_mut().unwrap().0.rules.as_mut().unwrap();
    let mut unwatched = rules[0].clone();
    rules[0].resources.as_mut().unwrap().retain(|resource| resource != "managedclusters");
    unwatched.verbs.retain(|verb| verb != "watch");
    rules.push(unwatched);
    let service = serve(process_group, hub, "stale", &identity).await;
    let app = TestPlacement(&fleet, "all");
    let placement_decisions = app.reaches("1 2").await;

    fleet.hub.merge(&cluster_path(&fleet, 1), json!({"metadata": {"labels": {"tier": "gold"}}})).await;
    app.edit(requiring(&labelled("tier", &["gold"]))).await;
    let before = reconciles(&service).await;
    eventually(async || {
        ensure!(reconciles(&service).await >= before + 3, "it has stopped trying");
        Ok(())
    })
    .await;
    assert_eq!(app.decisions().await.unwrap(), placement_decisions);
    hub.install_identity(&ServiceIdentity::of_service(HubService::Placement, "windrose-system"))
        .await
        .unwrap();
    app.reaches("1").await;
    service.kill();
}

async fn racing_and_killed_replicas_leave_no_gap(process_group: &ProcessGroup, hub: &ControlPlane) {
    let fleet = Fleet::new(hub, "race", 120).await;
    let identity = ServiceIdentity::of_service(HubService::Placement, "windrose-system");
    let replicas = [
        serve(process_group, hub, "first", &identity).await,
        serve(process_group, hub, "second", &identity).await,
    ];
    let app = TestPlacement(&fleet, "all");
    let holds = async |clusters: usize, decision_count: usize| {
        app.settled(|placement_decisions| {
            let found = (placement_decisions.iter().flat_map(clusters_of).count(), placement_decisions.len());
            ensure!(found == (clusters, decision_count), "clusters and PlacementDecisions are {found:?}");
            Ok(())
        })
        .await
    };
    holds(120, 2).await;
    let changes = async {
        // This cluster sorts first, and pushes the last cluster of a full PlacementDecision into the next.
        fleet.join(0).await;
        holds(121, 2).await;
        // The first PlacementDecision and the second swap clusters.
        for (replica, canary) in replicas.iter().cycle().zip(["5", "50", "99", "7"]) {
            app.edit(canaries(&[canary])).await;
            replica.restart().await.unwrap();
            assert_eq!(outline(&holds(121, 3).await[..1]), canary);
        }
        app.edit(json!({"decisionStrategy": null})).await;
        holds(121, 2).await;
    };
    app.keeps(hub, &(1..=120).map(|number| fleet.cluster(number)).collect(), changes).await;

    // So many leave at once that they are confirmed by a list.
    app.edit(requiring(&labelled("number", &["3"]))).await;
    let settled = (app.reaches("3").await, app.get().await);
    replicas[1].kill();
    replicas[0].restart().await.unwrap();
    TestPlacement::new(&fleet, "later", requiring(&labelled("number", &["4"]))).await.reaches("4").await;
    assert_eq!((app.decisions().await.unwrap(), app.get().await), settled, "a restart writes nothing");
}
