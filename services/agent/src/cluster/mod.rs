//! Access to the managed cluster: discovery, requests for objects of any kind, and caches of those objects.

mod api;
mod cached_object;
mod contents;
mod discovery;
mod error;
mod error_message;
mod informer;
mod object;
mod tracker;

pub(crate) use api::{ClusterApi, FIELD_MANAGER, WriteMode};
pub(crate) use discovery::Discovery;
pub(crate) use error::{Error, Result};
pub(crate) use error_message::one_line;
pub(crate) use informer::{Informer, Informers, ListSelector};
pub(crate) use object::{Kind, LiveObject, TargetObject};
pub(crate) use tracker::{ObjectTracker, TrackedObject};
