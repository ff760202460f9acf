//! Lets all the replica sets that use one repository share each listing and each download.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use ipnet::IpNet;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use super::git::{GitRepository, Refs};
use super::helm_repository::{ChartArchive, HelmRepository, Index};
use super::oci::OciRepository;
use super::{Credentials, Files, Location, LocationKind, SourceVersion};
use crate::metrics::count_fetch;

/// The repositories in use, by location and credentials.
pub(crate) struct Repositories {
    allowed_networks: Arc<[IpNet]>,
    in_use: Mutex<HashMap<(String, String), Weak<SharedRepository>>>,
}

/// A repository, with the outcomes of the last requests to its server. Its files are deleted once nobody holds it.
pub(crate) struct SharedRepository {
    repository: Repository,
    /// Locked during a request.
    requests: tokio::sync::Mutex<Requests>,
    rendering: Arc<Semaphore>,
}

enum Repository {
    Git(Arc<GitRepository>),
    Oci(OciRepository),
    Helm(HelmRepository),
    Archive(ChartArchive),
}

/// A repository's versions at one moment.
#[derive(Clone)]
enum Listing {
    Refs(Arc<Refs>),
    Index(Arc<Index>),
    One(SourceVersion),
}

#[derive(Default)]
struct Requests {
    listing: Option<TimedListing>,
    /// By digest. A new listing drops those that have failed, so that they are tried again.
    downloads: HashMap<String, Result<Files, String>>,
}

struct TimedListing {
    began: Instant,
    ended: Instant,
    /// Up to a tenth, by which the next poll is late.
    jitter: f32,
    outcome: Result<Listing, String>,
}

/// One look at a source.
pub(crate) struct Poll {
    /// A listing that began earlier is too old.
    not_before: Instant,
    interval: Duration,
    /// When a listing that it has used runs out.
    pub next: Option<Instant>,
    /// The repositories that it has opened. Holding them keeps their listings and files for the next poll.
    pub repositories: Vec<Arc<SharedRepository>>,
}

/// The version that a location points to.
pub(crate) struct Located {
    pub version: SourceVersion,
    shared: Arc<SharedRepository>,
    /// For Git: the listing in which it was found.
    refs: Option<Arc<Refs>>,
}

pub(crate) enum FetchError {
    /// Another reconcile is using the repository. Waiting for it would take a worker from other repositories.
    Busy,
    Failed(String),
}

impl From<String> for FetchError {
    fn from(problem: String) -> Self {
        Self::Failed(problem)
    }
}

impl Poll {
    pub(crate) fn new(not_before: Instant, interval: Duration) -> Self {
        Self { not_before, interval, next: None, repositories: Vec::new() }
    }

    /// A poll of other repositories that is as fresh as this.
    pub(crate) fn another(&self) -> Self {
        Self::new(self.not_before, self.interval)
    }
}

impl Repositories {
    pub(crate) fn new(allowed_networks: &[IpNet]) -> Self {
        Self { allowed_networks: allowed_networks.into(), in_use: Mutex::default() }
    }

    pub(crate) async fn locate(
        &self,
        location: &Location,
        credentials: &Credentials,
        poll: &mut Poll,
    ) -> Result<Located, FetchError> {
        let shared = self.open(location, credentials)?;
        poll.repositories.push(shared.clone());
        match shared.listing(poll).await? {
            Listing::Refs(refs) => Ok(Located { version: refs.resolve(location)?, shared, refs: Some(refs) }),
            Listing::One(version) => Ok(Located { version, shared, refs: None }),
            Listing::Index(index) => {
                let (name, chart) = index.resolve(location)?;
                let credentials = credentials.passed_on(&location.url, &chart.url);
                let mut located = Box::pin(self.locate(&chart, &credentials, poll)).await?;
                located.version.r#ref = Some(name);
                Ok(located)
            }
        }
    }

    fn open(&self, location: &Location, credentials: &Credentials) -> Result<Arc<SharedRepository>, String> {
        let key = (location.listing_key(), credentials.hash());
        let mut in_use = self.in_use.lock();
        if let Some(shared) = in_use.get(&key).and_then(Weak::upgrade) {
            return Ok(shared);
        }
        let networks = self.allowed_networks.clone();
        let repository = match location.kind {
            LocationKind::Git => {
                Repository::Git(GitRepository::new(&location.url, credentials.clone(), networks)?.into())
            }
            LocationKind::Oci => Repository::Oci(OciRepository::new(location, credentials, networks)?),
            LocationKind::HelmRepository => {
                Repository::Helm(HelmRepository::new(location, credentials, networks)?)
            }
            LocationKind::Archive => Repository::Archive(ChartArchive::new(location, credentials, networks)?),
            LocationKind::Upload => return Err("an upload is in no repository".to_owned()),
        };
        let requests = tokio::sync::Mutex::default();
        let shared = Arc::new(SharedRepository { repository, requests, rendering: Semaphore::new(1).into() });
        in_use.retain(|_, other| other.strong_count() > 0);
        in_use.insert(key, Arc::downgrade(&shared));
        Ok(shared)
    }
}

impl SharedRepository {
    pub(crate) fn is_busy(&self) -> bool {
        self.requests.try_lock().is_err() || self.rendering.available_permits() == 0
    }

    async fn listing(&self, poll: &mut Poll) -> Result<Listing, FetchError> {
        let mut requests = self.requests.try_lock().map_err(|_| FetchError::Busy)?;
        let Requests { listing, downloads } = &mut *requests;
        let listing = match listing {
            Some(listing) if listing.began >= poll.not_before && listing.ended.elapsed() < poll.interval => {
                listing
            }
            outdated => {
                let began = Instant::now();
                let outcome = match &self.repository {
                    Repository::Git(git) => git.list_refs().await.map(|refs| Listing::Refs(refs.into())),
                    Repository::Oci(oci) => oci.resolve().await.map(Listing::One),
                    Repository::Helm(helm) => helm.index().await.map(Listing::Index),
                    Repository::Archive(archive) => archive.resolve().await.map(Listing::One),
                };
                count_fetch("list", &outcome);
                // Git keeps what it has fetched by itself. Only the latest of the others is wanted.
                let is_latest =
                    |digest: &str| matches!(&outcome, Ok(Listing::One(latest)) if latest.digest == digest);
                downloads.retain(|digest, files| files.is_ok() && is_latest(digest));
                outdated.insert(TimedListing {
                    began,
                    ended: Instant::now(),
                    jitter: fastrand::f32() / 10.0,
                    outcome,
                })
            }
        };
        let runs_out = listing.ended + poll.interval.mul_f32(1.0 + listing.jitter);
        poll.next = Some(poll.next.map_or(runs_out, |next| next.min(runs_out)));
        Ok(listing.outcome.clone()?)
    }

    async fn download(&self, version: &SourceVersion) -> Result<Files, FetchError> {
        let mut requests = self.requests.try_lock().map_err(|_| FetchError::Busy)?;
        if let Some(outcome) = requests.downloads.get(&version.digest) {
            return Ok(outcome.clone()?);
        }
        let outcome = match &self.repository {
            Repository::Git(git) => {
                git.fetch(version).await.map(|()| Files::Commit(git.clone(), version.digest.clone()))
            }
            Repository::Oci(oci) => oci.pull(&version.digest).await,
            Repository::Archive(archive) => archive.download(&version.digest).await,
            Repository::Helm(_) => Err("an index has no files".to_owned()),
        };
        count_fetch("download", &outcome);
        requests.downloads.insert(version.digest.clone(), outcome.clone());
        Ok(outcome?)
    }
}

impl Located {
    /// One app of a repository is rendered at a time, so that a slow one leaves room for the others.
    pub(crate) fn begin_rendering(&self) -> Result<OwnedSemaphorePermit, FetchError> {
        self.shared.rendering.clone().try_acquire_owned().map_err(|_| FetchError::Busy)
    }

    /// If there are `public_keys`, one of them must have signed the version.
    pub(crate) async fn files(&self, public_keys: &[String]) -> Result<Files, FetchError> {
        let digest = &self.version.digest;
        let files = self.shared.download(&self.version).await?;
        match &self.shared.repository {
            _ if public_keys.is_empty() => {}
            Repository::Git(git) => git.verify(digest, public_keys).await?,
            Repository::Oci(oci) => oci.verify(digest, public_keys).await?,
            Repository::Helm(_) | Repository::Archive(_) => {
                return Err("it can have no signature".to_owned().into());
            }
        }
        Ok(files)
    }

    /// Whether this is known to have the same files at `path` as the `earlier` commit.
    pub(crate) async fn is_same_at(&self, earlier: &str, path: &str) -> Result<bool, FetchError> {
        let Repository::Git(git) = &self.shared.repository else { return Ok(false) };
        self.shared.download(&self.version).await?;
        Ok(git.are_same_at([earlier, &self.version.digest], path).await.unwrap_or(false))
    }

    /// Says so if the repository no longer has the `delivered` version as it was. A version that `is_release`, since it
    /// was chosen by its number, must not move at all.
    pub(crate) async fn rewritten(
        &self,
        delivered: &SourceVersion,
        is_release: bool,
    ) -> Result<Option<String>, FetchError> {
        let (Repository::Git(git), Some(refs)) = (&self.shared.repository, &self.refs) else {
            return Ok(self.version.replaces_release(delivered));
        };
        let Some(name) = &delivered.r#ref else { return Ok(None) };
        let Some(tip) = refs.version_of(name) else { return Ok(Some(format!("{name} has been deleted"))) };
        if tip.digest == delivered.digest {
            return Ok(None);
        }
        if is_release {
            return Ok(Some(format!("{name} has been moved")));
        }
        self.shared.download(&tip).await?;
        let is_kept = git.is_ancestor(&delivered.digest, &tip.digest).await?;
        Ok((!is_kept).then(|| "the history has been rewritten since the last rollout".to_owned()))
    }
}
