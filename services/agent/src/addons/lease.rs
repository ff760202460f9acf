//! Reports the health of an add-on that renews a Lease named after itself.

use std::pin::pin;
use std::time::Duration;

use futures::StreamExt;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1::Lease;
use windrose_api::addon::{AVAILABLE, HealthMode, ManagedClusterAddOn};
use windrose_api::condition::{Condition, ConditionStatus};
use windrose_controller::{Watch, WatchEvent};

use super::{AddonTask, InstallLocation};

const GRACE: SignedDuration = SignedDuration::from_secs(300);
/// Besides noticing an expiry, this restores a condition that the hub has set to Unknown.
const RECHECK: Duration = Duration::from_secs(30);

/// Where the add-on's Lease is, and whether the add-on has a status yet. `None` if its manager reports its health.
pub(super) fn location_of(addon: &ManagedClusterAddOn) -> Option<(InstallLocation, bool)> {
    let mode = addon.status.as_ref().and_then(|status| status.state.health_check).unwrap_or_default().mode;
    (mode == HealthMode::Lease).then(|| (InstallLocation::of(addon), addon.status.is_some()))
}

impl AddonTask<'_> {
    pub(super) async fn report_on_lease(&self, (location, has_status): &(InstallLocation, bool)) {
        // The add-on's manager is probably about to set the health check mode.
        if !has_status {
            tokio::time::sleep(RECHECK).await;
        }
        let watch =
            Watch::of::<Lease>(self.controller.client_for(location.is_hosted)).namespace(&location.namespace);
        let mut changes =
            pin!(watch.fields(&format!("metadata.name={}", self.key.name)).into_stream::<Lease>());
        let mut lease = None;
        let mut is_synced = false;
        loop {
            match tokio::time::timeout(RECHECK, changes.next()).await {
                Ok(Some(WatchEvent::Seen(_, seen))) => lease = Some(seen),
                Ok(Some(WatchEvent::Gone(_))) => lease = None,
                Ok(Some(WatchEvent::Synced)) => is_synced = true,
                _ => {}
            }
            if is_synced {
                self.set_condition(availability(lease.as_ref(), Timestamp::now())).await;
            }
        }
    }
}

fn availability(lease: Option<&Lease>, now: Timestamp) -> Condition {
    let renewed = lease.map(|lease| lease.spec.as_ref().and_then(|spec| spec.renew_time.as_ref()));
    let (status, reason, message) = match renewed {
        None => (ConditionStatus::Unknown, "ManagedClusterAddOnLeaseNotFound", "the add-on has no lease"),
        Some(Some(renewed)) if now.duration_since(renewed.0) < GRACE => {
            (ConditionStatus::True, "ManagedClusterAddOnLeaseUpdated", "the add-on renews its lease")
        }
        Some(_) => (
            ConditionStatus::False,
            "ManagedClusterAddOnLeaseUpdateStopped",
            "the add-on has stopped renewing its lease",
        ),
    };
    Condition::new(AVAILABLE, status, reason, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_is_good_for_five_minutes() {
        let lease = serde_json::json!({"spec": {"renewTime": "1970-01-01T00:00:00.000000Z"}});
        let lease: Lease = serde_json::from_value(lease).unwrap();
        let holds = |second| availability(Some(&lease), Timestamp::from_second(second).unwrap()).is_true();
        assert_eq!([299, 300].map(holds), [true, false]);
    }
}
