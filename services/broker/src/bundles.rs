//! Answers agents' requests for slices of bundles. The slices are encrypted, and the broker reads no key for them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};
use tonic::Status;
use windrose_bundle::{BundleSlice, CHUNK_BYTES};
use windrose_cloudevents::work::{SliceRequest, SliceResponse};
use windrose_hub_cache::BundleStore;

use crate::source::WorkSource;

/// Bounds the responses that can queue for one agent, and fits the usual limits of MQTT brokers.
const SLICE_BYTES: usize = 64 << 10;
const MAX_CACHED_CHUNKS: usize = 32;
/// Long enough for a wave of clusters to share one read, and short enough for a repaired bundle to show.
const CHUNK_MAX_AGE: Duration = Duration::from_secs(10);
const READ_TIMEOUT: Duration = Duration::from_secs(10);

/// Serves each cluster the bundles that its works name.
pub(crate) struct BundleServer {
    store: BundleStore,
    works: Arc<dyn WorkSource>,
    /// Oldest first. It is locked during a read, so that the agents which wait for one chunk share that read.
    chunks: Mutex<VecDeque<CachedChunk>>,
}

struct CachedChunk {
    bundle: String,
    index: usize,
    read_at: Instant,
    /// `None` if the hub lacks the chunk.
    bytes: Option<Vec<u8>>,
}

impl BundleServer {
    pub(crate) fn new(store: BundleStore, works: Arc<dyn WorkSource>) -> Self {
        Self { store, works, chunks: Mutex::default() }
    }

    /// The caller must have authorized the agent for `cluster`.
    pub(crate) async fn respond(
        &self,
        cluster: &str,
        request: SliceRequest,
    ) -> Result<SliceResponse, Status> {
        if !self.works.list_cached(cluster).iter().any(|work| work.bundle.as_deref() == Some(&request.bundle))
        {
            // Not `PermissionDenied`: this replica's cache may be behind the agent.
            return Err(Status::unavailable(format!("no work of the cluster {cluster} names that bundle")));
        }
        let slice = timeout(READ_TIMEOUT, self.slice(&request)).await;
        let slice = slice.map_err(|_| Status::unavailable("the hub's API server does not answer"))??;
        Ok(SliceResponse::new(request, slice))
    }

    async fn slice(
        &self,
        SliceRequest { bundle, offset }: &SliceRequest,
    ) -> Result<Option<BundleSlice>, Status> {
        let index = offset / CHUNK_BYTES;
        let slice_of =
            |chunk: &CachedChunk| Some(BundleSlice::of_chunk(chunk.bytes.as_ref()?, *offset, SLICE_BYTES));
        let mut chunks = self.chunks.lock().await;
        chunks.retain(|chunk| chunk.read_at.elapsed() < CHUNK_MAX_AGE);
        if let Some(chunk) = chunks.iter().find(|chunk| chunk.bundle == *bundle && chunk.index == index) {
            return Ok(slice_of(chunk));
        }
        let bytes = self
            .store
            .chunk(bundle, *offset)
            .await
            .map_err(|error| Status::unavailable(error.to_string()))?;
        if chunks.len() == MAX_CACHED_CHUNKS {
            chunks.pop_front();
        }
        chunks.push_back(CachedChunk { bundle: bundle.clone(), index, read_at: Instant::now(), bytes });
        Ok(chunks.back().and_then(slice_of))
    }
}
