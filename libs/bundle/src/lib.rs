//! A bundle holds an app's manifests, compressed and encrypted. The hub stores it once, and works name it. No I/O.
//!
//! The hub's [`NamingKey`] gives [`BundleContents`] a name and a [`BundleKey`], which encrypts them as a
//! [`PackedBundle`]. That is stored in chunks, and sent in [`BundleSlice`]s. Each work carries the bundle's key, sealed
//! to the [`AgentKey`] of its cluster.

mod contents;
mod keys;
mod packed;

pub use contents::{BundleContents, outline};
pub use keys::{AgentKey, BundleKey, NamingKey};
pub use packed::{
    BundleDownload, BundleError, BundleSlice, CHUNK_BYTES, MAX_BUNDLE_BYTES, PackedBundle, chunk_name,
};
