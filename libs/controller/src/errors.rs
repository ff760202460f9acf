//! Shortens errors for display.

use std::error::Error;

/// Reduces an API error to the API server's message, without kube's dump of the whole response, and a failed
/// connection to its cause.
pub fn simplify_api_error(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow::Error::msg(status.message),
        kube::Error::Service(cause) => anyhow::Error::from_boxed(cause),
        other => other.into(),
    }
}

/// The innermost of an error's sources. The outer ones mostly repeat its text.
pub fn root_cause<'a>(error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    anyhow::Chain::new(error).last().unwrap_or(error)
}
