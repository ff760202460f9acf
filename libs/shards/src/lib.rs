//! Direct delivery's store: a few ConfigMaps for each replica set, in place of a ManifestWork on each cluster.
//!
//! Clusters are hashed into buckets, and a set has two pages for each. Fan-out writes the [`Plan`], which
//! says what each cluster should run, and brokers write the [`Reports`]. A [`Template`] page, which is a
//! Secret, holds each revision that a plan names. [`Pages`] joins them into the same works that ManifestWorks are read as,
//! and only [`Store`] does I/O.

mod grouped;
mod index;
mod on_delete;
mod page;
mod plan;
mod reports;
mod slot;
mod store;
mod template;
#[cfg(test)]
mod tests;
mod work;

pub use index::{News, Pages, SetPages};
pub use on_delete::OnDelete;
pub use page::{Content, Damage, Page, Stored};
pub use plan::{Editor, Entry, Order, Plan};
pub use reports::{Answer, Heard, Reports};
pub use slot::{Slot, bucket_of, work_name};
pub use store::Store;
pub use template::Template;
pub use work::PlannedWork;
