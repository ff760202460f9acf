//! Makes one cluster's work from a revision and that cluster's facts. No I/O, no clock and no state.
//!
//! A [`Revision`] is compiled into a [`Renderer`]. The renderer picks from [`ClusterFacts`] the [`RenderInputs`] that
//! matter, and renders a work from those alone: first the overrides, then the share of replicas, then the values. Only
//! the shares depend on other clusters, and [`Renderer::render_all`] computes them. A [`RenderedRevision`] holds the
//! result for all of a rollout's clusters.

mod config_limits;
mod facts;
mod overrides;
mod rendered;
mod rendered_revision;
mod renderer;
mod revision;
mod selector;
mod split;
#[cfg(test)]
mod tests;
mod values;

pub use config_limits::check_config_limits;
pub use facts::ClusterFacts;
pub use rendered::{RenderedWork, RenderedWorks, UNBOUND_MESSAGE};
pub use rendered_revision::{ClustersWithFacts, Grants, RenderedRevision};
pub use renderer::{RenderInputs, Renderer};
pub use revision::{Revision, content_hash};
