//! Fetches and reads Git repositories with the real `git`.

mod cache;
mod credentials;
mod refs;
mod repository;
mod url;

pub(crate) use cache::{Busy, Repositories, SharedRepository};
pub(crate) use credentials::Credentials;
pub(crate) use refs::{GitVersion, Refs};
pub(crate) use repository::{EntryKind, Repository, TreeEntry, without_folder};
