//! The events by which an agent fetches a bundle, one slice at a time.

use k8s_openapi::ByteString;
use serde::{Deserialize, Serialize};
use windrose_bundle::BundleSlice;

use crate::event::ORIGINAL_SOURCE;
use crate::{Action, DataType, Event};

/// Asks for a bundle's bytes from `offset` on.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SliceRequest {
    pub bundle: String,
    pub offset: usize,
}

/// Has as many of the bytes as the source chooses to send.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SliceResponse {
    pub request: SliceRequest,
    /// `None` if the hub lacks them.
    bytes: Option<ByteString>,
    is_last: bool,
}

impl SliceRequest {
    /// `source` is the one that has sent the work.
    pub fn event(&self, agent: &str, cluster: &str, source: &str) -> Event {
        let event = Event::new(DataType::Works.spec(Action::BundleRequest), agent, cluster);
        event.with_text(ORIGINAL_SOURCE, source).with_data(self)
    }
}

impl SliceResponse {
    pub fn new(request: SliceRequest, slice: Option<BundleSlice>) -> Self {
        let is_last = slice.as_ref().is_some_and(|slice| slice.is_last);
        Self { request, bytes: slice.map(|slice| ByteString(slice.bytes)), is_last }
    }

    pub fn into_slice(self) -> Option<BundleSlice> {
        self.bytes.map(|ByteString(bytes)| BundleSlice { bytes, is_last: self.is_last })
    }

    /// The response with the first half of its bytes. `None` if it has fewer than two.
    pub fn halved(mut self) -> Option<Self> {
        let ByteString(bytes) = self.bytes.as_mut().filter(|bytes| bytes.0.len() > 1)?;
        bytes.truncate(bytes.len() / 2);
        Some(Self { is_last: false, ..self })
    }

    pub fn event(&self, source: &str, cluster: &str) -> Event {
        Event::new(DataType::Works.spec(Action::BundleResponse), source, cluster).with_data(self)
    }
}
