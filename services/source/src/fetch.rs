//! Finds the version that a source points to, and gets its files.

mod address;
mod cache;
mod credentials;
mod files;
mod git;
mod helm_repository;
mod http;
mod location;
mod oci;
mod version;

pub(crate) use cache::{FetchError, Located, Poll, Repositories, SharedRepository};
pub(crate) use credentials::Credentials;
pub(crate) use files::{EntryKind, Files, TreeEntry};
pub(crate) use location::{Location, LocationKind};
pub(crate) use version::{SourceVersion, is_range, locked_version};
