//! Matches the slices of bundles that arrive as events to the requests that wait for them.

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use windrose_bundle::BundleSlice;
use windrose_cloudevents::work::{SliceRequest, SliceResponse};

#[derive(Default)]
pub(super) struct PendingSlices(Mutex<Vec<(SliceRequest, oneshot::Sender<SliceResponse>)>>);

impl PendingSlices {
    /// Call this before the request is sent.
    pub(super) fn expect(
        &self,
        request: SliceRequest,
    ) -> impl Future<Output = Result<Option<BundleSlice>>> + use<> {
        let (sender, response) = oneshot::channel();
        let mut pending = self.0.lock();
        pending.retain(|(_, sender)| !sender.is_closed());
        pending.push((request, sender));
        async { response.await.map(SliceResponse::into_slice).context("the agent is stopping") }
    }

    /// A response that nobody waits for is dropped.
    pub(super) fn receive(&self, response: &SliceResponse) {
        for (_, sender) in self.0.lock().extract_if(.., |(request, _)| *request == response.request) {
            let _ = sender.send(response.clone());
        }
    }
}
