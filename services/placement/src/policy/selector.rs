//! Tests on a cluster's labels and claims.

use std::fmt;

use windrose_api::cluster::ClaimSelector;
use windrose_api::selector::{LabelSelector, Matcher, Mismatch};

use super::Misconfiguration;
use crate::cluster::Cluster;

/// A label selector together with a claim selector. A cluster must match both.
#[derive(Debug)]
pub(super) struct Selector {
    labels: Matcher,
    claims: Matcher,
}

/// Why a cluster does not match a [`Selector`]. It reads like "label canary is missing".
pub(super) struct SelectorMismatch<'a>(&'static str, Mismatch<'a>);

impl fmt::Display for SelectorMismatch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.0, self.1)
    }
}

impl Selector {
    pub(super) fn compile(
        stage: &'static str,
        field: &str,
        labels: Option<LabelSelector>,
        claims: Option<ClaimSelector>,
    ) -> Result<Self, Misconfiguration> {
        let invalid = |part, problem| Misconfiguration::new(stage, format!("{field}.{part}"), problem);
        Ok(Self {
            labels: labels.unwrap_or_default().compile().map_err(|why| invalid("labelSelector", why))?,
            claims: Matcher::new(&claims.unwrap_or_default().match_expressions)
                .map_err(|why| invalid("claimSelector", why))?,
        })
    }

    pub(super) fn check<'a>(&'a self, cluster: &'a Cluster) -> Result<(), SelectorMismatch<'a>> {
        self.labels.check(|key| cluster.labels.get(key)).map_err(|why| SelectorMismatch("label", why))?;
        self.claims.check(|key| cluster.claims.get(key)).map_err(|why| SelectorMismatch("claim", why))
    }
}
