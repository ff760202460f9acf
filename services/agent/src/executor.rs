//! Checks that a work's executor may do what the agent is about to do with its own permissions.

mod escalation;
mod team;

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::authorization::v1::SubjectAccessReview;
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding, Role, RoleBinding};
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use windrose_api::groups::RBAC;
use windrose_api::work::{Executor, ExecutorServiceAccount, Grant, GroupKind, ResourceIdentifier};
use windrose_controller::{Watch, WatchEvent};

use self::team::TeamBinding;
use crate::cluster::{ClusterApi, Discovery, Error, Kind, Result, TargetObject, WriteMode, one_line};
use crate::json;

/// How long an allowed permission is cached. An authorizer other than RBAC can change with no event to watch.
pub(crate) const PERMISSION_TTL: Duration = Duration::from_secs(5 * 60);

/// How long the API server's authorizer may take to see a new binding, and how often it is asked.
const BINDING_TIMEOUT: Duration = Duration::from_secs(5);
const BINDING_POLL: Duration = Duration::from_millis(50);

/// A user, a verb and an object.
type PermissionKey = (User, &'static str, ResourceIdentifier);

/// What a work does with an object.
#[derive(Clone, Copy, Debug, Hash)]
pub(crate) struct ObjectAccess {
    pub(crate) only_reads: bool,
    pub(crate) deletes: bool,
}

/// The identity of an executor in access reviews and impersonated requests.
#[derive(Clone, PartialEq, Eq, Hash)]
struct User {
    name: String,
    /// The groups of every service account in its namespace.
    groups: [String; 3],
    /// The groups that a team's grant adds.
    granted_groups: Vec<String>,
}

/// Authorizes works' executors with SubjectAccessReviews.
pub(crate) struct ExecutorAuthorizer {
    api: ClusterApi,
    /// When each permission was confirmed, if caching is on. Denials are never cached.
    cache: Option<Mutex<HashMap<PermissionKey, Instant>>>,
    epoch: AtomicU64,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum AccessDecision {
    Allowed,
    Denied(String),
}

impl ExecutorAuthorizer {
    pub(crate) fn new(api: ClusterApi, caching: bool) -> Self {
        Self { api, cache: caching.then(Mutex::default), epoch: AtomicU64::new(0) }
    }

    /// Changes whenever earlier decisions may have become wrong.
    pub(crate) fn epoch(&self) -> u64 {
        self.epoch.load(Ordering::Relaxed)
    }

    /// With caching on, empties the cache and calls `changed` whenever a role or a binding changes.
    pub(crate) async fn run(&self, changed: impl Fn()) {
        let Some(cache) = &self.cache else { return };
        let client = self.api.client();
        let watches = [
            Watch::of::<Role>(client),
            Watch::of::<RoleBinding>(client),
            Watch::of::<ClusterRole>(client),
            Watch::of::<ClusterRoleBinding>(client),
        ];
        let changes =
            futures::stream::select_all(watches.map(|watch| watch.into_stream::<IgnoredAny>().boxed()));
        let mut batches = changes.ready_chunks(1024);
        while let Some(batch) = batches.next().await {
            let mut cache = cache.lock();
            cache.clear();
            if !batch.iter().all(|change| matches!(change, WatchEvent::Interrupted(_))) {
                self.epoch.fetch_add(1, Ordering::Relaxed);
                changed();
            }
        }
    }

    /// `body` is what the work writes, if anything. A team's object must be within its grant.
    pub(crate) async fn check(
        &self,
        discovery: &Discovery,
        executor: &Executor,
        target: &TargetObject,
        access: ObjectAccess,
        body: Option<Value>,
    ) -> Result<AccessDecision> {
        let Some(account) = executor.account() else {
            return Ok(AccessDecision::Denied("the executor names no service account".to_owned()));
        };
        let body = body.filter(|_| target.kind.group == RBAC);
        let bindings = match &executor.grant {
            Some(grant) => TeamBinding::needed_for(discovery, grant, target, body.is_some()).await?,
            None => Vec::new(),
        };
        let user = User::new(account, &bindings);
        for binding in &bindings {
            match self.ensure_binding(account, binding).await {
                Err(error @ Error::Refused { .. }) => {
                    let group = binding.group();
                    return Ok(AccessDecision::Denied(format!(
                        "the agent cannot bind a role to the group {group}: {error}"
                    )));
                }
                outcome => outcome?,
            }
        }
        let is_team = executor.grant.is_some();
        let id = if is_team { team::scoped_id(target) } else { target.id() };
        let verbs =
            ["create", "update", "patch", "get"].into_iter().chain(access.deletes.then_some("delete"));
        // Open Cluster Management's agent asks for every verb even where it only reads.
        for verb in verbs.filter(|&verb| verb == "get" || !(is_team && access.only_reads)) {
            if !self.is_allowed(&user, verb, &id, &target.kind.version).await? {
                let advice = if is_team {
                    format!("; {}", grant_advice(&account.name, target))
                } else {
                    String::new()
                };
                return Ok(AccessDecision::Denied(format!(
                    "{} is not allowed to {verb} {target}{advice}",
                    user.name
                )));
            }
        }
        let Some(body) = body else { return Ok(AccessDecision::Allowed) };
        let Some(refusal) = self.refused_escalation(&user, target, body).await? else {
            return Ok(AccessDecision::Allowed);
        };
        let advice = match is_team {
            true => escalation::advice(discovery, &account.name, target, &refusal).await?,
            false => None,
        };
        let advice = advice.unwrap_or_else(|| one_line(&refusal));
        Ok(AccessDecision::Denied(format!(
            "{} is not allowed to grant what {target} grants; {advice}",
            user.name
        )))
    }

    /// Checks by an impersonated dry run, as only the API server knows whether a role grants more than its author has.
    /// Returns the server's message if it does.
    async fn refused_escalation(
        &self,
        user: &User,
        target: &TargetObject,
        mut body: Value,
    ) -> Result<Option<String>> {
        for field in ["uid", "resourceVersion", "labels", "annotations"] {
            json::remove(&mut body, &["metadata", field]);
        }
        self.api.refusal_to_create_as(&user.name, &user.granted_groups, target, &body).await
    }

    /// Creates the binding unless it is already effective, and waits until the API server's authorizer sees it.
    async fn ensure_binding(&self, account: &ExecutorServiceAccount, binding: &TeamBinding) -> Result<()> {
        // In this group alone, since `admin` allows the probe for many kinds, though not their status.
        let user = User::new(account, std::slice::from_ref(binding));
        let is_effective = async || self.is_allowed(&user, "patch", &binding.probe(), "").await;
        if !is_effective().await? {
            binding.create(&self.api).await?;
            let deadline = Instant::now() + BINDING_TIMEOUT;
            while !is_effective().await? && Instant::now() < deadline {
                sleep(BINDING_POLL).await;
            }
        }
        Ok(())
    }

    async fn is_allowed(
        &self,
        user: &User,
        verb: &'static str,
        id: &ResourceIdentifier,
        version: &str,
    ) -> Result<bool> {
        let key = (user.clone(), verb, id.clone());
        let epoch = self.epoch();
        let is_fresh = |confirmed_at: &Instant| confirmed_at.elapsed() < PERMISSION_TTL;
        if self.cache.as_ref().is_some_and(|cache| cache.lock().get(&key).is_some_and(is_fresh)) {
            return Ok(true);
        }
        let review = json!({"spec": {
            "user": user.name,
            "groups": user.groups.iter().chain(&user.granted_groups).collect::<Vec<_>>(),
            "resourceAttributes": {
                "verb": verb,
                "group": id.group,
                "version": version,
                "resource": id.resource,
                "namespace": id.namespace,
                "name": id.name,
            },
        }});
        let reviews = TargetObject::new(Kind::of::<SubjectAccessReview>(false), "", "");
        let response: Value = self.api.create(&reviews, &review, WriteMode::Write).await?.view()?;
        let allowed = response["status"]["allowed"] == true;
        if let Some(cache) = self.cache.as_ref().filter(|_| allowed && epoch == self.epoch()) {
            let mut cache = cache.lock();
            if cache.len() == cache.capacity() {
                cache.retain(|_, confirmed_at| is_fresh(confirmed_at));
            }
            cache.insert(key, Instant::now());
        }
        Ok(allowed)
    }
}

impl User {
    fn new(
        ExecutorServiceAccount { namespace, name }: &ExecutorServiceAccount,
        bindings: &[TeamBinding],
    ) -> Self {
        Self {
            name: format!("system:serviceaccount:{namespace}:{name}"),
            groups: [
                "system:serviceaccounts".to_owned(),
                "system:authenticated".to_owned(),
                format!("system:serviceaccounts:{namespace}"),
            ],
            granted_groups: bindings.iter().map(TeamBinding::group).collect(),
        }
    }
}

/// Tells a team how to request a kind that the role `admin` does not cover.
fn grant_advice(team: &str, target: &TargetObject) -> String {
    let kind = GroupKind { group: target.kind.group.clone(), kind: target.kind.name.clone() };
    Grant { kinds: vec![kind], ..Grant::default() }.command_hint(team)
}

#[cfg(test)]
mod tests;
