//! The managed cluster: its kinds, its objects, and what is known about them.

mod api;
mod discovery;
mod error;
mod informer;
mod object;
mod occupants;
mod refusal;
mod sightings;
mod tracker;

pub(crate) use api::{Api, FIELD_MANAGER, Mode};
pub(crate) use discovery::Discovery;
pub(crate) use error::{Error, Result};
pub(crate) use informer::{Informer, Informers, Query};
pub(crate) use object::{Kind, Live, Target};
pub(crate) use tracker::{Tracked, Tracker};
