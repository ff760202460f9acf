//! How Windrose opens a connection to a server outside its own cluster.
//!
//! Proxies and certificates follow the rules of Go's standard library, so that the settings which work for `kubectl`
//! work here too. A [`Connector`] reaches the server, through a [`Proxy`] if there is one, and the caller starts TLS on
//! top, with a [`TrustStore`].

mod connector;
mod no_proxy;
mod proxy;
mod trust;

use std::error::Error;

pub use connector::{Connector, Stream};
pub use no_proxy::is_loopback;
pub use proxy::Proxy;
pub use trust::{TrustStore, system_certificates};

/// An error and all its causes, in one line. The errors of hyper and tonic say only that a connection failed, and leave
/// the reason to their sources.
pub fn describe(error: &(dyn Error + 'static)) -> String {
    let mut line = String::new();
    for cause in anyhow::Chain::new(error).map(ToString::to_string) {
        if line.is_empty() {
            line = cause;
        } else if !line.contains(&cause) {
            line = format!("{line}: {cause}");
        }
    }
    explain_tls(&line)
}

/// Rewords what rustls says of a server that speaks another protocol.
pub fn explain_tls(message: &str) -> String {
    message.replace(
        "received corrupt message of type InvalidContentType",
        "the answer is not TLS; check the port, and whether it serves https",
    )
}
