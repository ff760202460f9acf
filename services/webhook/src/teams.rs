//! Makes a replica set run as its team. No I/O.

use serde_json::{Value, json};
use windrose_api::work::Executor;

/// Sets the executor. The API server sends only replica sets that name no account and whose author may not act as the
/// agent.
pub(crate) fn run_as_team(replica_set: &Value, team: &str) -> Option<Value> {
    let mut replica_set = replica_set.clone();
    // One that has a source may have no template yet.
    let spec = replica_set.get_mut("spec")?.as_object_mut()?;
    let template = spec.entry("manifestWorkTemplate").or_insert_with(|| json!({})).as_object_mut()?;
    template.insert("executor".to_owned(), json!(Executor::of_team(team)));
    Some(replica_set)
}
