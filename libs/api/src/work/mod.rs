//! The group `work.open-cluster-management.io`: what runs on a cluster, and rolling it out to many.

mod admission;
mod applied;
mod bundle;
mod config;
mod directives;
mod driver;
mod helm;
mod lifecycle;
mod manifest_work;
mod masking;
mod origin;
mod per_cluster;
mod phase;
mod removal;
mod replica_set;
mod retention;
mod safeguards;
mod secrets;
mod source;
mod status;
mod strategy;
mod team;

pub use admission::*;
pub use applied::*;
pub use bundle::*;
pub use config::*;
pub use directives::*;
pub use driver::*;
pub use helm::*;
pub use lifecycle::*;
pub use manifest_work::*;
pub use masking::*;
pub use origin::*;
pub use per_cluster::*;
pub use phase::*;
pub use removal::*;
pub use replica_set::*;
pub use retention::*;
pub use safeguards::*;
pub use secrets::*;
pub use source::*;
pub use status::*;
pub use strategy::*;
pub use team::*;

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use schemars::{JsonSchema, schema_for};

    use super::*;

    #[track_caller]
    fn assert_has_fields<Spec: JsonSchema>(guarded: &[&str], others: &[&str]) {
        let schema = schema_for!(Spec).to_value();
        let fields = schema["properties"].as_object().unwrap().keys().map(String::as_str);
        assert_eq!(
            fields.collect::<BTreeSet<_>>(),
            [guarded, others].concat().into_iter().collect(),
            "if a new field changes what clusters run, add it to the spec's constant; if not, to this test"
        );
    }

    #[test]
    fn each_field_is_known_to_change_what_clusters_run_or_not() {
        assert_has_fields::<ManifestWorkSpec>(&ManifestWorkSpec::CONTENT_FIELDS, &["deleteOption"]);
        assert_has_fields::<ManifestWorkReplicaSetSpec>(
            &ManifestWorkReplicaSetSpec::REVISION_FIELDS,
            &[
                "abortRevision",
                "approvals",
                "cascadeDeletionPolicy",
                "confirmRemoval",
                "dependsOn",
                "failover",
                "paused",
                "placementRefs",
                "retry",
                "revisionHistoryLimit",
                "rollbackRevision",
                // It changes the template, and admission guards it as such.
                "source",
            ],
        );
    }
}
