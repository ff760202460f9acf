//! What each way of storing works must provide.

use anyhow::Result;
use kube::api::DynamicObject;
use windrose_api::work::DeliveryMode;
use windrose_controller::Key;
use windrose_hub_cache::OnDelete;
use windrose_telemetry::TraceParent;

use crate::{
    AccessUpdate, ClusterWork, DesiredState, KeyedWorks, PendingRelease, ReleaseConfirmation, StoreError,
    WorkWrite, WriteObserver,
};

/// One form in which works are stored. A backend is given only the works that it stores, and each method has the
/// contract of its namesake on [`WorkStore`](crate::WorkStore).
pub(crate) trait Backend {
    /// What is needed to delete the listed works, and no work that replaces one of them.
    type DeleteTargets;

    fn work_name(replica_set: &Key) -> String;

    async fn get(&self, work: &Key) -> Result<Option<DynamicObject>, StoreError>;

    async fn list_on_cluster(&self, cluster: &str) -> Result<Vec<ClusterWork>, StoreError>;

    async fn list(&self, replica_set: &Key, delivery: Option<DeliveryMode>) -> Result<Listing<Self>>;

    fn list_cached(&self, replica_set: &Key, works: KeyedWorks) -> Listing<Self>;

    async fn apply(&self, desired: DesiredState<'_>, writes: Vec<WorkWrite>, observer: &impl WriteObserver);

    async fn set_access(&self, replica_set: &Key, updates: Vec<AccessUpdate>) -> Result<()>;

    async fn advance_deletions(
        &self,
        replica_set: &Key,
        works: KeyedWorks,
        on_delete: OnDelete,
    ) -> Result<()>;

    async fn delete(
        &self,
        replica_set: &Key,
        targets: Self::DeleteTargets,
        trace: Option<TraceParent>,
        has_successor: impl Fn() -> bool,
    ) -> Result<bool>;

    async fn release(
        &self,
        cluster: &str,
        confirmation: ReleaseConfirmation,
    ) -> Result<Option<PendingRelease>, StoreError>;
}

/// The works that one backend has for one replica set.
pub(crate) struct Listing<B: Backend + ?Sized> {
    pub total: usize,
    /// How many are not being deleted yet. `targets` covers these.
    pub undeleted: usize,
    pub targets: B::DeleteTargets,
}
