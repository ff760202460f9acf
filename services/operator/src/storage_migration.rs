//! Rewrites objects that may be stored in an old version, so that the version can be dropped.

use anyhow::{Context, Result, anyhow};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::Client;
use kube::api::{ObjectMeta, PartialObjectMeta};
use serde_json::{Value, json};
use windrose_controller::{ErrorExt, Key, Objects, Preconditions, WriteOutcome, simplify_api_error};

use crate::crds::{self, LiveCrds, as_list};
use crate::installation::{InstallationState, StageError, StageResult};
use crate::untyped::key;

const MIGRATED: &str = "MigrationSucceeded";
/// Each API server takes a moment to start using a CRD's new storage version, and none reports when it has.
const STORAGE_VERSION_DELAY: SignedDuration = SignedDuration::from_secs(5);

/// Returns whether to reconcile again soon. A failed migration shows in its own condition, and does not fail the
/// installation.
pub(crate) async fn migrate(
    client: &Client,
    crds: &LiveCrds,
    just_written: bool,
    installation: &mut InstallationState,
) -> StageResult<bool> {
    let outdated: Vec<_> =
        crds.live.values().filter(|crd| crds::is_from_this_version(crd) && has_old_versions(crd)).collect();
    if outdated.is_empty() {
        // Updates the condition's observed generation, and covers a migration that another operator has finished.
        if installation.status.conditions.get(MIGRATED).is_some() {
            set_migrated(installation);
        }
        return Ok(false);
    }
    let names = outdated.iter().map(|crd| key(crd).to_string()).collect::<Vec<_>>().join(", ");
    if just_written {
        installation.remove_condition(MIGRATED);
    }
    let since = installation
        .status
        .conditions
        .get(MIGRATED)
        .filter(|condition| condition.is_false())
        .map(|condition| condition.last_transition_time);
    if since.is_none_or(|since| Timestamp::now().duration_since(since) < STORAGE_VERSION_DELAY) {
        installation.set_condition(
            MIGRATED,
            false,
            "StorageVersionMigrationProcessing",
            format!("Rewriting {names}"),
        );
        return Ok(true);
    }
    for crd in outdated {
        match rewrite(client, crd).await {
            Ok(WriteOutcome::Written { .. }) => {}
            Ok(WriteOutcome::Stale) => return Err(StageError::Conflict),
            Err(error) => {
                installation.set_condition(
                    MIGRATED,
                    false,
                    "StorageVersionMigrationFailed",
                    error.one_line(),
                );
                return Ok(true);
            }
        }
    }
    set_migrated(installation);
    Ok(true)
}

fn set_migrated(installation: &mut InstallationState) {
    installation.set_condition(
        MIGRATED,
        true,
        "StorageVersionMigrationSucceed",
        "Nothing is stored in an old version",
    );
}

fn has_old_versions(crd: &Value) -> bool {
    let current = crds::storage_resource(crd).version;
    as_list(&crd["status"]["storedVersions"]).iter().any(|version| *version != *current)
}

async fn rewrite(client: &Client, crd: &Value) -> Result<WriteOutcome> {
    let resource = crds::storage_resource(crd);
    let objects = Objects::of_resource(client, resource.clone());
    let all = objects.list::<PartialObjectMeta>("", "").await.map_err(simplify_api_error);
    for PartialObjectMeta { metadata, .. } in all.with_context(|| format!("listing {}", resource.plural))? {
        // An empty patch stores the object in the new version. On a conflict, somebody else's write has done so.
        let key = Key::of(&metadata);
        let preconditions = Preconditions::of(&metadata);
        let _: WriteOutcome = objects.merge(&key, preconditions, json!({})).await.map_err(|error| {
            anyhow!("rewriting the {} {key}: {}", resource.kind, simplify_api_error(error))
        })?;
    }
    let meta: ObjectMeta = serde_json::from_value(crd["metadata"].clone())?;
    let definitions = Objects::of::<CustomResourceDefinition>(client);
    let status = json!({"storedVersions": [resource.version]});
    definitions.merge_status(&key(crd), Preconditions::of(&meta), status).await.map_err(simplify_api_error)
}
