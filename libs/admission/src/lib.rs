//! What the hub's API server enforces: policies where CEL can say it, and webhooks for the rest.

mod expressions;
mod policies;
mod webhooks;

use k8s_openapi::api::admissionregistration::v1::MatchCondition;
pub use policies::policies;
pub use webhooks::{
    MUTATE_CLUSTER, MUTATE_REPLICA_SET, RECORD_CHANGE, VALIDATE_CLUSTER, VALIDATE_JOIN, VALIDATE_PLACEMENT,
    VALIDATE_REPLICA_SET, VALIDATE_WORK, webhooks,
};

fn match_condition(name: &str, expression: impl Into<String>) -> MatchCondition {
    MatchCondition { name: name.to_owned(), expression: expression.into() }
}

fn strings(values: &[&str]) -> Option<Vec<String>> {
    Some(values.iter().map(|&word| word.to_owned()).collect())
}
