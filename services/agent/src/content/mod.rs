//! Computes the desired content of an object, and compares the live object with it. Nothing here does I/O.

mod compare;
mod desired;
mod dropped;
mod fields;
mod ignore;
mod kinds;
mod lists;
mod marks;
mod merge;
mod prepare;

pub(crate) use compare::Fingerprint;
pub(crate) use desired::{DesiredObject, InvalidManifest, ManifestChange};
pub(crate) use kinds::{holds_data, is_recreatable};
pub(crate) use marks::{MarkState, Owner, OwnershipMarks, WATCH_LABEL};

#[cfg(test)]
mod tests;
