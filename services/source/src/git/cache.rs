//! Lets all the replica sets that use one repository share each listing and each fetch.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use ipnet::IpNet;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::Instant;

use super::{Credentials, GitVersion, Refs, Repository};

/// The repositories in use, by URL and credentials.
pub(crate) struct Repositories {
    allowed_networks: Arc<[IpNet]>,
    in_use: Mutex<HashMap<(String, String), Weak<SharedRepository>>>,
}

/// A repository, with the outcomes of the last requests to its server.
pub(crate) struct SharedRepository {
    pub repository: Repository,
    /// Locked during a request.
    listing: tokio::sync::Mutex<Option<Listing>>,
    rendering: Semaphore,
}

/// Another reconcile is fetching or rendering the repository. Waiting for it would take a worker from other repositories.
pub(crate) struct Busy;

struct Listing {
    began: Instant,
    ended: Instant,
    /// Up to a tenth, by which the next poll is late.
    jitter: f32,
    refs: Result<Arc<Refs>, String>,
    /// By commit. A fetch that has failed is repeated after the next listing.
    fetches: HashMap<String, Result<(), String>>,
}

impl Repositories {
    pub(crate) fn new(allowed_networks: &[IpNet]) -> Self {
        Self { allowed_networks: allowed_networks.into(), in_use: Mutex::default() }
    }

    /// The clone is deleted once nobody holds the result.
    pub(crate) fn open(&self, url: &str, credentials: Credentials) -> Result<Arc<SharedRepository>, String> {
        let key = (url.to_owned(), credentials.hash());
        let mut in_use = self.in_use.lock();
        if let Some(shared) = in_use.get(&key).and_then(Weak::upgrade) {
            return Ok(shared);
        }
        let repository = Repository::new(url, credentials, self.allowed_networks.clone())?;
        let shared = Arc::new(SharedRepository {
            repository,
            listing: tokio::sync::Mutex::default(),
            rendering: Semaphore::new(1),
        });
        in_use.retain(|_, other| other.strong_count() > 0);
        in_use.insert(key, Arc::downgrade(&shared));
        Ok(shared)
    }
}

impl SharedRepository {
    pub(crate) fn is_busy(&self) -> bool {
        self.listing.try_lock().is_err() || self.rendering.available_permits() == 0
    }

    /// One app of a repository is rendered at a time, so that a slow one leaves room for the others.
    pub(crate) fn begin_rendering(&self) -> Result<SemaphorePermit<'_>, Busy> {
        self.rendering.try_acquire().map_err(|_| Busy)
    }

    /// The refs as of `not_before` or later and no older than `interval`, with the time of the next poll.
    pub(crate) async fn refs(
        &self,
        not_before: Instant,
        interval: Duration,
    ) -> Result<(Result<Arc<Refs>, String>, Instant), Busy> {
        let mut locked = self.listing.try_lock().map_err(|_| Busy)?;
        let listing = match &mut *locked {
            Some(listing) if listing.began >= not_before && listing.ended.elapsed() < interval => listing,
            outdated => {
                let began = Instant::now();
                let refs = self.repository.list_refs().await.map(Arc::new);
                let jitter = fastrand::f32() / 10.0;
                outdated.insert(Listing {
                    began,
                    ended: Instant::now(),
                    jitter,
                    refs,
                    fetches: HashMap::new(),
                })
            }
        };
        Ok((listing.refs.clone(), listing.ended + interval.mul_f32(1.0 + listing.jitter)))
    }

    /// Call after [`Self::refs`].
    pub(crate) async fn fetch(&self, version: &GitVersion) -> Result<Result<(), String>, Busy> {
        let mut locked = self.listing.try_lock().map_err(|_| Busy)?;
        let fetches = &mut locked.as_mut().ok_or(Busy)?.fetches;
        if let Some(outcome) = fetches.get(&version.commit) {
            return Ok(outcome.clone());
        }
        let outcome = self.repository.fetch(version).await;
        fetches.insert(version.commit.clone(), outcome.clone());
        Ok(outcome)
    }
}
