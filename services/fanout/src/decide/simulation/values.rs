//! Values that are missing, or that change at an awkward moment.

use jiff::SignedDuration;
use serde_json::{Value, json};

use super::hub::{CLUSTERS, FakeHub};

fn hub(strategy: &Value) -> FakeHub {
    let mut hub = FakeHub::new(strategy);
    hub.edit(&json!({"clusterValues": [{"name": "tier", "from": "Label", "key": "tier"}]}));
    hub
}

#[test]
fn a_canary_that_can_get_no_work_is_not_skipped() {
    let mut hub = hub(&json!({"type": "ProgressivePerGroup"}));
    hub.tiers.remove("a");
    assert_eq!(hub.reconcile(), "");
    hub.tiers.insert("a", 1);
    assert_eq!(hub.reconcile(), "a");
}

#[test]
fn a_cluster_that_can_get_no_work_keeps_no_revision_from_becoming_good() {
    let mut hub = hub(&json!({"type": "All"}));
    hub.tiers.remove("a");
    assert_eq!(hub.reconcile(), "bcdefg");
    CLUSTERS.into_iter().for_each(|cluster| _ = hub.report(cluster, true));
    hub.reconcile();
    assert_eq!(hub.replica_set().status.current_revision.as_deref(), Some(&*hub.replica_set().revision_id));
}

#[test]
fn a_value_that_changes_during_a_soak_gets_a_deadline_of_its_own() {
    let limits = json!({"maxConcurrency": 1, "progressDeadline": "5m", "minSuccessTime": "10m"});
    let mut hub = hub(&json!({"type": "Progressive", "progressive": limits}));
    assert_eq!(hub.reconcile(), "a");
    hub.report("a", true);
    hub.now += SignedDuration::from_mins(8);
    hub.tiers.insert("a", 1);
    assert_eq!([hub.reconcile(), hub.reconcile()], ["a", ""]);
    assert_eq!(hub.replica_set().status.rollout.as_ref().unwrap().failed, []);
}
