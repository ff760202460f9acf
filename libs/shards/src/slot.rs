//! Where a cluster's entry lies. All of it is derived, so no two writers can choose differently, and all of
//! it is stored.

use std::fmt;

use sha2::{Digest, Sha256};
use windrose_controller::Key;
use windrose_hub_cache::ownership;

/// More would mean more writes for each rollout, and fewer would mean larger pages.
const BUCKETS: u8 = 16;

/// One bucket of one replica set.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Slot {
    pub set: Key,
    pub bucket: u8,
}

impl Slot {
    pub fn of(set: &Key, cluster: &str) -> Self {
        Self { set: set.clone(), bucket: bucket_of(cluster) }
    }
}

impl fmt::Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}#{}", self.set, self.bucket)
    }
}

pub fn bucket_of(cluster: &str) -> u8 {
    Sha256::digest(cluster)[0] % BUCKETS
}

/// The name of the set's planned work on every cluster: a DNS label, and not that of its ManifestWorks.
pub fn work_name(set: &Key) -> String {
    ownership::work_name(&Key::new(format!("plan:{}", set.namespace), set.name.clone())).replace('.', "-")
}
