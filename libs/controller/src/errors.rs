//! Errors in words for people.

use std::error::Error;

/// A refusal in the API server's own words, without the client's dump of the whole answer.
pub fn plain(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(refusal) => anyhow::Error::msg(refusal.message),
        other => other.into(),
    }
}

/// The last of an error's sources. The ones above it mostly repeat it.
pub fn root_cause<'a>(error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    anyhow::Chain::new(error).last().unwrap_or(error)
}
