use serde_json::json;

use super::*;
use crate::registration::testing::{Server, cluster};

const ACCEPTED: &str = "HubAcceptedManagedCluster=True";

#[tokio::test(start_paused = true)]
async fn the_lease_is_renewed_at_the_clusters_interval_while_it_is_accepted() {
    let hub = Server::new(|_, _| Some(200));
    let (member, seen) = hub.member(None);
    let phases = async {
        for (spec, gaps) in [
            (json!({"hubAcceptsClient": true}), Some(60..=76)),
            (json!({"hubAcceptsClient": true, "leaseDurationSeconds": 8}), Some(8..=11)),
            (json!({"hubAcceptsClient": false}), None),
        ] {
            seen.send_replace(cluster(&spec, ACCEPTED));
            sleep(Duration::from_secs(600)).await;
            let renewals = hub.calls("PUT", "/namespaces/a/leases/managed-cluster-lease");
            let mut seen_gaps = renewals.windows(2).map(|pair| pair[1].at - pair[0].at);
            match gaps {
                Some(gaps) => {
                    assert!(renewals.len() >= 8 && seen_gaps.all(|gap| gaps.contains(&gap)), "{spec}");
                }
                None => assert!(renewals.is_empty()),
            }
        }
    };
    tokio::select! {
        biased;
        () = phases => assert!(hub.calls("POST", "").is_empty(), "the lease is the hub's to create"),
        () = keep_renewing(&member, None) => panic!("it has given up"),
    }
}

#[tokio::test(start_paused = true)]
async fn a_hub_that_takes_no_renewal_is_given_up_only_where_there_is_another() {
    let hub = Server::new(|_, _| Some(500));
    let (member, _seen) = hub.member(cluster(&json!({"hubAcceptsClient": true}), ACCEPTED));
    let began = tokio::time::Instant::now();
    let give_up_after = Duration::from_secs(600);
    keep_renewing(&member, Some(give_up_after)).await;
    assert_eq!(began.elapsed().as_secs(), 600);
    assert!(timeout(2 * give_up_after, keep_renewing(&member, None)).await.is_err());
}
