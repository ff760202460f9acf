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

/// An error as text for a condition or a log.
pub trait ErrorExt {
    /// The error and its causes in one line, without kube's dump of the whole response.
    fn one_line(&self) -> String;
}

impl ErrorExt for anyhow::Error {
    fn one_line(&self) -> String {
        one_line(self.chain())
    }
}

impl ErrorExt for kube::Error {
    fn one_line(&self) -> String {
        one_line(anyhow::Chain::new(self))
    }
}

fn one_line(causes: anyhow::Chain<'_>) -> String {
    let mut parts = Vec::new();
    for cause in causes {
        match cause.downcast_ref() {
            Some(kube::Error::Api(status)) => {
                parts.push(status.message.clone());
                break;
            }
            Some(kube::Error::Service(_)) => {}
            _ => parts.push(cause.to_string()),
        }
    }
    windrose_dial::explain_tls(&parts.join(": "))
}

#[cfg(test)]
mod tests {
    use kube::core::Status;

    use super::*;

    #[test]
    fn a_line_has_each_step_and_the_api_servers_message_once() {
        let refusal = kube::Error::Api(Status::failure("no such namespace", "NotFound").boxed());
        assert_eq!(refusal.one_line(), "no such namespace");
        assert_eq!(anyhow::Error::new(refusal).context("writing").one_line(), "writing: no such namespace");
        assert_eq!(kube::Error::Service("refused".into()).one_line(), "refused");
    }
}
