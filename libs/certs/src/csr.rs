//! Reads and writes the status of a CertificateSigningRequest.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::certificates::v1::{CertificateSigningRequest, CertificateSigningRequestCondition};

/// A signer takes well under a second. An approved request that has waited this long is reported as not signed.
pub const SIGNING_DEADLINE: Duration = Duration::from_secs(10);

/// What a CertificateSigningRequest's status says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CsrState<'a> {
    Undecided,
    /// The request is approved, and waits for its signer.
    Approved,
    /// The certificate, as PEM.
    Issued(&'a [u8]),
    /// The request was denied, or its signer failed. The text says why.
    Refused(String),
}

impl<'a> CsrState<'a> {
    pub fn of(request: &'a CertificateSigningRequest) -> Self {
        let Some(status) = &request.status else { return Self::Undecided };
        let find = |name: &str| {
            status
                .conditions
                .iter()
                .flatten()
                .find(|condition| condition.type_ == name && condition.status == "True")
        };
        match (find("Denied").or(find("Failed")), &status.certificate) {
            (Some(end), _) => {
                let why = end.message.as_deref().or(end.reason.as_deref()).unwrap_or_default();
                Self::Refused(format!("{} ({why})", end.type_))
            }
            (None, Some(pem)) if !pem.0.is_empty() => Self::Issued(&pem.0),
            _ if find("Approved").is_some() => Self::Approved,
            _ => Self::Undecided,
        }
    }
}

/// An approver's decision. A variant's name is the type of the condition that is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CsrDecision {
    Approved,
    Denied,
}

impl CsrDecision {
    /// Returns the request with this decision added, to be sent to the `approval` subresource. Other conditions stay.
    pub fn apply_to(
        self,
        request: &CertificateSigningRequest,
        reason: &str,
        message: &str,
    ) -> CertificateSigningRequest {
        let mut decided = request.clone();
        let conditions = decided.status.get_or_insert_default().conditions.get_or_insert_default();
        conditions.push(CertificateSigningRequestCondition {
            type_: format!("{self:?}"),
            status: "True".to_owned(),
            reason: Some(reason.to_owned()),
            message: Some(message.to_owned()),
            last_update_time: Some(Timestamp::now().into()),
            last_transition_time: None,
        });
        decided
    }
}

/// The entry of an agent's Secret that holds a [`pending_request`] while its request to join is open.
pub const PENDING_REQUEST_ENTRY: &str = "pending.request";

/// Says under which name an agent has asked to join, and at which API server or broker.
pub fn pending_request(cluster: &str, address: &str) -> String {
    format!("{cluster} at {address}")
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn request(conditions: &[&str], certificate: &str) -> CertificateSigningRequest {
        let conditions =
            conditions.iter().map(|name| json!({"type": name, "status": "True", "reason": "Why"}));
        let status = json!({"conditions": conditions.collect::<Value>(), "certificate": certificate});
        serde_json::from_value(json!({"status": status})).unwrap()
    }

    #[test]
    fn a_refusal_comes_before_a_certificate_and_that_before_an_approval() {
        for (conditions, certificate, expected) in [
            (&["Reviewed"][..], "", CsrState::Undecided),
            (&["Approved"], "", CsrState::Approved),
            (&["Approved"], "cGVt", CsrState::Issued(b"pem")),
            (&["Approved", "Failed"], "cGVt", CsrState::Refused("Failed (Why)".into())),
            (&["Denied"], "", CsrState::Refused("Denied (Why)".into())),
        ] {
            assert_eq!(CsrState::of(&request(conditions, certificate)), expected);
        }
    }

    #[test]
    fn a_decision_keeps_the_conditions_of_others() {
        let decided = CsrDecision::Approved.apply_to(&request(&["Reviewed"], ""), "Why", "");
        let conditions = decided.status.unwrap().conditions.unwrap();
        assert!(conditions.iter().map(|condition| &condition.type_).eq(["Reviewed", "Approved"]));
    }
}
