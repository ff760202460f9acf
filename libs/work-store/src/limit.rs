//! One limit on the writes that are in flight.

use std::sync::Arc;

use anyhow::Result;
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

/// Enough to keep an API server busy, and few enough to stay within one priority level's share of it.
const MAX_WRITES: usize = 32;

/// Runs writes concurrently, under a limit that all clones share. It is fair, so a large rollout does not starve a
/// small one.
#[derive(Clone)]
pub(crate) struct WriteLimit(Arc<Semaphore>);

impl WriteLimit {
    pub(crate) fn new() -> Self {
        Self(Arc::new(Semaphore::new(MAX_WRITES)))
    }

    pub(crate) async fn for_each<T>(&self, items: Vec<T>, write: impl AsyncFn(T)) {
        let limited = |item| async {
            let _permit = self.0.acquire().await;
            write(item).await;
        };
        stream::iter(items).for_each_concurrent(MAX_WRITES, limited).await;
    }

    /// One failure stops no other write. Returns the last failure.
    pub(crate) async fn try_each<T>(
        &self,
        items: Vec<T>,
        write: impl AsyncFn(T) -> Result<()>,
    ) -> Result<()> {
        let outcome = Mutex::new(Ok(()));
        self.for_each(items, async |item| {
            if let Err(error) = write(item).await {
                *outcome.lock() = Err(error);
            }
        })
        .await;
        outcome.into_inner()
    }
}
