//! Makes one cluster's work from a revision and that cluster's facts. No I/O, no clock and no state.
//!
//! A [`Revision`] is compiled into a [`Tailor`]. That picks from a cluster's [`Facts`] the [`Inputs`]
//! that matter, and renders a work from those alone: first the overrides, then the share of replicas,
//! then the values. Only the shares depend on other clusters, and [`Tailor::fit`] works them out.

mod choice;
mod facts;
mod fitting;
mod overrides;
mod revision;
mod split;
mod tailor;
#[cfg(test)]
mod tests;
mod values;

pub use facts::Facts;
pub use fitting::{Fit, Fitting, UNBOUND};
pub use revision::{Revision, content_hash};
pub use tailor::{Inputs, Tailor};
