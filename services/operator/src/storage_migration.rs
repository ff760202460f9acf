//! Rewrites objects that may be stored in an old version, so that the version can be dropped.

use anyhow::{Context, Result, anyhow};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::Client;
use kube::api::{ObjectMeta, PartialObjectMeta};
use serde_json::{Value, json};
use windrose_controller::{Guard, Key, Objects, Outcome, plain};

use crate::crds::{self, Crds, items};
use crate::installation::{Halt, Record, Step};
use crate::untyped::key;

const MIGRATED: &str = "MigrationSucceeded";
/// Each API server takes a moment to store in a CRD's new version, and none says when it does.
const SETTLING: SignedDuration = SignedDuration::from_secs(5);

/// Returns whether a further pass has anything to do. Its failure is no failure of the installation.
pub(crate) async fn migrate(
    client: &Client,
    crds: &Crds,
    just_written: bool,
    installation: &mut Record,
) -> Step<bool> {
    let outdated: Vec<_> = crds.live.values().filter(|crd| crds::is_ours(crd) && has_old_versions(crd)).collect();
    if outdated.is_empty() {
        // Keeps it true of the current generation, and of a migration that another operator has finished.
        if installation.status.conditions.get(MIGRATED).is_some() {
            succeed(installation);
        }
        return Ok(false);
    }
    let names = outdated.iter().map(|crd| key(crd).to_string()).collect::<Vec<_>>().join(", ");
    if just_written {
        installation.unsay(MIGRATED);
    }
    let since =
        installation.status.conditions.get(MIGRATED).filter(|condition| condition.is_false()).map(|condition| condition.last_transition_time);
    if since.is_none_or(|since| Timestamp::now().duration_since(since) < SETTLING) {
        installation.say(MIGRATED, false, "StorageVersionMigrationProcessing", format!("Rewriting {names}"));
        return Ok(true);
    }
    for crd in outdated {
        match rewrite(client, crd).await {
            Ok(Outcome::Written { .. }) => {}
            Ok(Outcome::Stale) => return Err(Halt::Raced),
            Err(error) => {
                installation.say(MIGRATED, false, "StorageVersionMigrationFailed", format!("{error:#}"));
                return Ok(true);
            }
        }
    }
    succeed(installation);
    Ok(true)
}

fn succeed(installation: &mut Record) {
    installation.say(MIGRATED, true, "StorageVersionMigrationSucceed", "Nothing is stored in an old version");
}

fn has_old_versions(crd: &Value) -> bool {
    let current = crds::resource(crd).version;
    items(&crd["status"]["storedVersions"]).iter().any(|version| *version != *current)
}

async fn rewrite(client: &Client, crd: &Value) -> Result<Outcome> {
    let resource = crds::resource(crd);
    let objects = Objects::of_resource(client, resource.clone());
    let all = objects.list::<PartialObjectMeta>("", "").await.map_err(plain);
    for PartialObjectMeta { metadata, .. } in all.with_context(|| format!("listing {}", resource.plural))? {
        // An empty patch stores it afresh. If it is stale, somebody else's write has done so.
        let key = Key::of(&metadata);
        let preconditions = Guard::of(&metadata);
        let _: Outcome = objects
            .merge(&key, preconditions, json!({}))
            .await
            .map_err(|error| anyhow!("rewriting the {} {key}: {}", resource.kind, plain(error)))?;
    }
    let meta: ObjectMeta = serde_json::from_value(crd["metadata"].clone())?;
    let definitions = Objects::of::<CustomResourceDefinition>(client);
    let status = json!({"storedVersions": [resource.version]});
    definitions.merge_status(&key(crd), Guard::of(&meta), status).await.map_err(plain)
}
