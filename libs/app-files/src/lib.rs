//! Turns an app's files into its objects, and refuses what no cluster would take. No I/O.

mod exports;
mod fields;
pub mod helm_set;
pub mod helm_values;
mod manifests;
mod names;
mod object;

pub use fields::check_embedded_manifests;
pub use manifests::{AppFile, AppFiles, MAX_APP_BYTES, without_empty_metadata};
pub use names::is_dns_label;
pub use object::{AppObject, AppObjectId};
