//! Certificate signing requests (CSRs), certificates, and the tokens for joining a hub. Nothing here does I/O.

mod ca;
mod csr;
mod encoding;
mod join_token;
mod key;
mod requester;
mod subject;

pub use ca::CertificateAuthority;
pub use csr::{CsrDecision, CsrState, PENDING_REQUEST_ENTRY, SIGNING_DEADLINE, pending_request};
pub use encoding::{ca_bundle, to_pem};
pub use join_token::{BrokerEndpoint, JoinToken, check_server_url, is_external_url, is_service_url};
pub use key::PrivateKey;
pub use requester::{REQUESTER_GROUPS_ANNOTATION, with_true_requester};
pub use subject::{Certificate, SigningRequest, Subject};
