//! Signing requests, client certificates and invitations to join a hub. Nothing here does I/O.

mod armour;
mod authority;
mod invitation;
mod key;
mod requester;
mod state;
mod subject;

pub use armour::to_pem;
pub use authority::Authority;
pub use invitation::Invitation;
pub use key::PrivateKey;
pub use requester::{REQUESTER_GROUPS_ANNOTATION, with_true_requester};
pub use state::{RequestState, Verdict};
pub use subject::{Certificate, SigningRequest, Subject};
