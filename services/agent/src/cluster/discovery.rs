//! Which kinds the cluster serves. Each API version is asked for when a manifest first needs it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIGroup, APIResourceList};
use parking_lot::Mutex;
use tokio::time::Instant;
use windrose_api::work::{AppliedResource, GroupKind};

use super::{ClusterApi, Error, Kind, Result};

/// Locked during a fetch, so that works which need the same version share one request.
type SharedListing = Arc<tokio::sync::Mutex<Option<Listing>>>;

/// A cache of the cluster's discovery documents.
pub(crate) struct Discovery {
    api: ClusterApi,
    versions: Mutex<HashMap<(String, String), SharedListing>>,
}

/// The kinds of one API group version, or why they could not be fetched.
struct Listing {
    kinds: Result<Vec<Arc<Kind>>>,
    fetched_at: Instant,
}

impl Discovery {
    pub(crate) fn new(api: ClusterApi) -> Self {
        Self { api, versions: Mutex::default() }
    }

    /// A kind stays cached until [`Self::invalidate_on`] drops it. That a kind is missing is cached for `negative_ttl`.
    pub(crate) async fn kind(
        &self,
        (group, version, name): (&str, &str, &str),
        negative_ttl: Duration,
    ) -> Result<Option<Arc<Kind>>> {
        self.find(group, version, negative_ttl, |kind| kind.name == name).await
    }

    /// The kind of an inventory entry, in any version that is still served. `None` only if the cluster says now that
    /// there is no such kind, in which case the object is gone as well.
    pub(crate) async fn kind_of(&self, entry: &AppliedResource) -> Result<Option<Arc<Kind>>> {
        let is_entry_kind = |kind: &Kind| kind.plural == entry.resource;
        let found = self.find(&entry.group, &entry.version, Duration::ZERO, is_entry_kind).await?;
        if found.is_some() || entry.group.is_empty() {
            return Ok(found);
        }
        self.find_in_any_version(&entry.group, Duration::ZERO, is_entry_kind).await
    }

    /// Like [`Self::kind`], where the version does not matter.
    pub(crate) async fn kind_in_any_version(
        &self,
        GroupKind { group, kind: name }: &GroupKind,
        negative_ttl: Duration,
    ) -> Result<Option<Arc<Kind>>> {
        self.find_in_any_version(group, negative_ttl, |kind| kind.name == *name).await
    }

    /// Like [`Self::kind_in_any_version`], by the resource's plural name.
    pub(crate) async fn kind_of_resource(
        &self,
        group: &str,
        plural: &str,
        negative_ttl: Duration,
    ) -> Result<Option<Arc<Kind>>> {
        self.find_in_any_version(group, negative_ttl, |kind| kind.plural == plural).await
    }

    async fn find_in_any_version(
        &self,
        group: &str,
        negative_ttl: Duration,
        is_wanted: impl Fn(&Kind) -> bool + Copy,
    ) -> Result<Option<Arc<Kind>>> {
        if group.is_empty() {
            return self.find(group, "v1", negative_ttl, is_wanted).await;
        }
        let discovered = self.api.discover::<APIGroup>(group, "").await?;
        for served in discovered.iter().flat_map(|group| &group.versions) {
            if let Some(kind) = self.find(group, &served.version, negative_ttl, is_wanted).await? {
                return Ok(Some(kind));
            }
        }
        Ok(None)
    }

    /// Drops the kind's group version from the cache, if `error` shows that the kind is no longer served.
    pub(crate) fn invalidate_on(&self, error: &Error, kind: &Kind) {
        if *error == Error::KindNotServed {
            self.versions.lock().remove(&(kind.group.clone(), kind.version.clone()));
        }
    }

    async fn find(
        &self,
        group: &str,
        version: &str,
        negative_ttl: Duration,
        wanted: impl Fn(&Kind) -> bool,
    ) -> Result<Option<Arc<Kind>>> {
        let search = |listing: &Listing| {
            Ok(listing.kinds.as_ref().map_err(Clone::clone)?.iter().find(|kind| wanted(kind)).cloned())
        };
        let shared = self.versions.lock().entry((group.to_owned(), version.to_owned())).or_default().clone();
        let mut listing = shared.lock().await;
        if let Some(listing) = &*listing {
            let found = search(listing);
            if matches!(found, Ok(Some(_))) || listing.fetched_at.elapsed() < negative_ttl {
                return found;
            }
        }
        let fetched_at = Instant::now();
        match (self.fetch(group, version).await, &*listing) {
            // The kinds that are known stay usable.
            (Err(error), Some(Listing { kinds: Ok(_), .. })) => Err(error),
            (kinds, _) => search(listing.insert(Listing { kinds, fetched_at })),
        }
    }

    async fn fetch(&self, group: &str, version: &str) -> Result<Vec<Arc<Kind>>> {
        let listed =
            self.api.discover::<APIResourceList>(group, version).await?.unwrap_or_default().resources;
        let with_status: HashSet<_> =
            listed.iter().filter_map(|resource| resource.name.strip_suffix("/status")).collect();
        let kinds = listed.iter().filter(|resource| !resource.name.contains('/')).map(|resource| Kind {
            group: group.to_owned(),
            version: version.to_owned(),
            name: resource.kind.clone(),
            plural: resource.name.clone(),
            namespaced: resource.namespaced,
            has_status: with_status.contains(resource.name.as_str()),
        });
        Ok(kinds.map(Arc::new).collect())
    }
}
