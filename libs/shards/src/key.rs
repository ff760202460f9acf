//! Which shard holds a cluster's entry, and what a planned work is called. Both are derived, so no two writers can
//! choose differently, and both are part of the stored format.

use std::fmt;

use sha2::{Digest, Sha256};
use windrose_controller::Key;
use windrose_hub_cache::ownership;

/// How many buckets a replica set's clusters are hashed into. More buckets would mean more writes for each rollout, and
/// fewer would mean larger shards.
const BUCKETS: u8 = 16;

/// Identifies one bucket of one replica set, and so its plan shard and its status shard.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ShardKey {
    pub replica_set: Key,
    pub bucket: u8,
}

impl ShardKey {
    pub fn of(replica_set: &Key, cluster: &str) -> Self {
        Self { replica_set: replica_set.clone(), bucket: bucket_of(cluster) }
    }
}

impl fmt::Display for ShardKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}#{}", self.replica_set, self.bucket)
    }
}

/// The bucket whose shards hold the cluster's entries, in every replica set.
pub fn bucket_of(cluster: &str) -> u8 {
    Sha256::digest(cluster)[0] % BUCKETS
}

/// The name of the replica set's planned work on every cluster. It is a DNS label, and differs from the name of the
/// replica set's ManifestWorks.
pub fn work_name(replica_set: &Key) -> String {
    ownership::work_name(&Key::new(format!("plan:{}", replica_set.namespace), replica_set.name.clone()))
        .replace('.', "-")
}
