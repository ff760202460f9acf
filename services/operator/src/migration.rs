//! Rewrites objects that may be stored in an old version, so that the version can be dropped.

use anyhow::{Context, Result, anyhow};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::Client;
use kube::api::{ObjectMeta, PartialObjectMeta};
use serde_json::{Value, json};
use windrose_controller::{Guard, Key, Objects, Outcome, plain};

use crate::crds::{self, Crds, items};
use crate::record::{Halt, Record, Step};
use crate::untyped::key;

const MIGRATED: &str = "MigrationSucceeded";
/// Each API server takes a moment to store in a CRD's new version, and none says when it does.
const SETTLING: SignedDuration = SignedDuration::from_secs(5);

/// Returns whether a further pass has anything to do. Its failure is no failure of the installation.
pub(crate) async fn migrate(
    client: &Client,
    crds: &Crds,
    just_written: bool,
    record: &mut Record,
) -> Step<bool> {
    let due: Vec<_> = crds.live.values().filter(|crd| crds::is_ours(crd) && has_old_versions(crd)).collect();
    if due.is_empty() {
        // Keeps it true of the current generation, and of a migration that another operator has finished.
        if record.status.conditions.get(MIGRATED).is_some() {
            succeed(record);
        }
        return Ok(false);
    }
    let names = due.iter().map(|crd| key(crd).to_string()).collect::<Vec<_>>().join(", ");
    if just_written {
        record.unsay(MIGRATED);
    }
    let since =
        record.status.conditions.get(MIGRATED).filter(|it| it.is_false()).map(|it| it.last_transition_time);
    if since.is_none_or(|since| Timestamp::now().duration_since(since) < SETTLING) {
        record.say(MIGRATED, false, "StorageVersionMigrationProcessing", format!("Rewriting {names}"));
        return Ok(true);
    }
    for crd in due {
        match rewrite(client, crd).await {
            Ok(Outcome::Written { .. }) => {}
            Ok(Outcome::Stale) => return Err(Halt::Raced),
            Err(error) => {
                record.say(MIGRATED, false, "StorageVersionMigrationFailed", format!("{error:#}"));
                return Ok(true);
            }
        }
    }
    succeed(record);
    Ok(true)
}

fn succeed(record: &mut Record) {
    record.say(MIGRATED, true, "StorageVersionMigrationSucceed", "Nothing is stored in an old version");
}

fn has_old_versions(crd: &Value) -> bool {
    let current = crds::resource(crd).version;
    items(&crd["status"]["storedVersions"]).iter().any(|it| *it != *current)
}

async fn rewrite(client: &Client, crd: &Value) -> Result<Outcome> {
    let resource = crds::resource(crd);
    let objects = Objects::of_resource(client, resource.clone());
    let all = objects.list::<PartialObjectMeta>("", "").await.map_err(plain);
    for PartialObjectMeta { metadata, .. } in all.with_context(|| format!("listing {}", resource.plural))? {
        // An empty patch stores it afresh. If it is stale, somebody else's write has done so.
        let key = Key::of(&metadata);
        let guard = Guard::of(&metadata);
        let _: Outcome = objects
            .merge(&key, guard, json!({}))
            .await
            .map_err(|error| anyhow!("rewriting the {} {key}: {}", resource.kind, plain(error)))?;
    }
    let meta: ObjectMeta = serde_json::from_value(crd["metadata"].clone())?;
    let definitions = Objects::of::<CustomResourceDefinition>(client);
    let status = json!({"storedVersions": [resource.version]});
    definitions.merge_status(&key(crd), Guard::of(&meta), status).await.map_err(plain)
}
