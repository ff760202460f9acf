//! Checks that a work's executor may do what the agent is about to do with its own permissions.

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
use windrose_api::work::{Executor, ExecutorServiceAccount, Grant, GroupKind, ResourceIdentifier};
use windrose_controller::{Change, Watch};

use self::team::Binding;
use crate::cluster::{Api, Error, Kind, Mode, Result, Target};
use crate::json;

/// How long an allowed permission is cached. An authorizer other than RBAC can change with no event to watch.
pub(crate) const PERMISSION_LIFETIME: Duration = Duration::from_secs(5 * 60);

/// How long the API server's authorizer may take to see a new binding, and how often it is asked.
const BINDING_TIMEOUT: Duration = Duration::from_secs(5);
const BINDING_POLL: Duration = Duration::from_millis(50);

/// A user, a verb and an object.
type Question = (User, &'static str, ResourceIdentifier);

/// What a work does with an object.
#[derive(Clone, Copy, Debug, Hash)]
pub(crate) struct Usage {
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
pub(crate) struct Executors {
    api: Api,
    /// When each permission was confirmed, if caching is on. Denials are never cached.
    granted: Option<Mutex<HashMap<Question, Instant>>>,
    epoch: AtomicU64,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Allowed,
    Denied(String),
}

impl Executors {
    pub(crate) fn new(api: Api, caching: bool) -> Self {
        Self { api, granted: caching.then(Mutex::default), epoch: AtomicU64::new(0) }
    }

    /// Changes whenever earlier decisions may have become wrong.
    pub(crate) fn epoch(&self) -> u64 {
        self.epoch.load(Ordering::Relaxed)
    }

    /// With caching on, empties the cache and calls `changed` whenever a role or a binding changes.
    pub(crate) async fn run(&self, changed: impl Fn()) {
        let Some(cache) = &self.granted else { return };
        let client = self.api.client();
        let watches = [
            Watch::of::<Role>(client),
            Watch::of::<RoleBinding>(client),
            Watch::of::<ClusterRole>(client),
            Watch::of::<ClusterRoleBinding>(client),
        ];
        let changes = futures::stream::select_all(watches.map(|watch| watch.changes::<IgnoredAny>().boxed()));
        let mut batches = changes.ready_chunks(1024);
        while let Some(batch) = batches.next().await {
            let mut cache = cache.lock();
            cache.clear();
            if !batch.iter().all(|change| matches!(change, Change::Interrupted(_))) {
                self.epoch.fetch_add(1, Ordering::Relaxed);
                changed();
            }
        }
    }

    /// `body` is what the work writes, if anything. A team's object must be within its grant.
    pub(crate) async fn check(
        &self,
        executor: &Executor,
        target: &Target,
        access: Usage,
        body: Option<Value>,
    ) -> Result<Verdict> {
        let Some(account) = executor.account() else {
            return Ok(Verdict::Denied("the executor names no service account".to_owned()));
        };
        let bindings = executor.grant.as_ref().map(|grant| Binding::all(grant, target)).unwrap_or_default();
        let user = User::new(account, &bindings);
        for binding in &bindings {
            match self.bind(&user, binding).await {
                Err(error @ Error::Refused { .. }) => {
                    let group = binding.group();
                    return Ok(Verdict::Denied(format!(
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
            if !self.may(&user, verb, &id, &target.kind.version).await? {
                let advice =
                    if is_team { format!("; {}", request_for(&account.name, target)) } else { String::new() };
                return Ok(Verdict::Denied(format!(
                    "{} is not allowed to {verb} {target}{advice}",
                    user.name
                )));
            }
        }
        match body.filter(|_| target.kind.group == "rbac.authorization.k8s.io") {
            Some(body) => self.check_escalation(&user, target, body).await,
            None => Ok(Verdict::Allowed),
        }
    }

    /// Checks by an impersonated dry run, as only the API server knows whether a role grants more than its author has.
    async fn check_escalation(&self, user: &User, target: &Target, mut body: Value) -> Result<Verdict> {
        for field in ["uid", "resourceVersion", "labels", "annotations"] {
            json::remove(&mut body, &["metadata", field]);
        }
        let User { name, granted_groups, .. } = user;
        match self.api.try_create_as(name, granted_groups, target, &body).await {
            Ok(_) | Err(Error::Exists) => Ok(Verdict::Allowed),
            Err(error) if error.has_code(403) => {
                Ok(Verdict::Denied(format!("{name} is not allowed to grant what {target} grants: {error}")))
            }
            Err(error) => Err(error),
        }
    }

    /// Creates the binding unless it is already effective, and waits until the API server's authorizer sees it.
    async fn bind(&self, user: &User, binding: &Binding) -> Result<()> {
        let is_effective = async || self.may(user, "patch", &binding.probe(), "").await;
        if !is_effective().await? {
            binding.create(&self.api).await?;
            let deadline = Instant::now() + BINDING_TIMEOUT;
            while !is_effective().await? && Instant::now() < deadline {
                sleep(BINDING_POLL).await;
            }
        }
        Ok(())
    }

    async fn may(
        &self,
        user: &User,
        verb: &'static str,
        id: &ResourceIdentifier,
        version: &str,
    ) -> Result<bool> {
        let key = (user.clone(), verb, id.clone());
        let epoch = self.epoch();
        let is_fresh = |confirmed_at: &Instant| confirmed_at.elapsed() < PERMISSION_LIFETIME;
        if self.granted.as_ref().is_some_and(|cache| cache.lock().get(&key).is_some_and(is_fresh)) {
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
        let reviews = Target::new(Kind::of::<SubjectAccessReview>(false), "", "");
        let response: Value = self.api.create(&reviews, &review, Mode::Write).await?.view()?;
        let allowed = response["status"]["allowed"] == true;
        if let Some(cache) = self.granted.as_ref().filter(|_| allowed && epoch == self.epoch()) {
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
        bindings: &[Binding],
    ) -> Self {
        Self {
            name: format!("system:serviceaccount:{namespace}:{name}"),
            groups: [
                "system:serviceaccounts".to_owned(),
                "system:authenticated".to_owned(),
                format!("system:serviceaccounts:{namespace}"),
            ],
            granted_groups: bindings.iter().map(Binding::group).collect(),
        }
    }
}

/// Tells a team how to request a kind that the role `admin` does not cover.
fn request_for(team: &str, target: &Target) -> String {
    let kind = GroupKind { group: target.kind.group.clone(), kind: target.kind.name.clone() };
    Grant { kinds: vec![kind], ..Grant::default() }.request(team)
}

#[cfg(test)]
mod tests;
