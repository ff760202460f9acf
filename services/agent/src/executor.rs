//! Checks that a work's executor may do what the agent is about to do with its own rights.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::authorization::v1::SubjectAccessReview;
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding, Role, RoleBinding};
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::time::Instant;
use windrose_api::work::{Executor, ExecutorServiceAccount, ResourceIdentifier};
use windrose_controller::{Change, Watch};

use crate::cluster::{Api, Error, Kind, Mode, Result, Target};
use crate::json;

/// How long a permission is believed. An authorizer other than RBAC changes its mind unseen.
pub(crate) const PERMISSION_LIFETIME: Duration = Duration::from_secs(5 * 60);

type Question = (ExecutorServiceAccount, &'static str, ResourceIdentifier);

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

    /// Changes whenever earlier verdicts may have become wrong.
    pub(crate) fn epoch(&self) -> u64 {
        self.epoch.load(Ordering::Relaxed)
    }

    /// With caching on, empties the cache and calls `changed` whenever a role or a binding changes.
    pub(crate) async fn run(&self, changed: impl Fn()) {
        let Some(granted) = &self.granted else { return };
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
            let mut granted = granted.lock();
            granted.clear();
            if !batch.iter().all(|change| matches!(change, Change::Interrupted(_))) {
                self.epoch.fetch_add(1, Ordering::Relaxed);
                changed();
            }
        }
    }

    /// `deletes` says that the work may delete the object. `body` is what it writes, if anything.
    pub(crate) async fn check(
        &self,
        executor: &Executor,
        target: &Target,
        deletes: bool,
        body: Option<Value>,
    ) -> Result<Verdict> {
        let Some(account) = executor.subject.as_ref().and_then(|subject| subject.service_account.as_ref())
        else {
            return Ok(Verdict::Denied("the executor names no service account".to_owned()));
        };
        let user = user(account);
        for verb in ["create", "update", "patch", "get"].into_iter().chain(deletes.then_some("delete")) {
            if !self.may(account, verb, target).await? {
                return Ok(Verdict::Denied(format!("{user} is not allowed to {verb} {target}")));
            }
        }
        // Only the server knows whether a role grants more than its author has.
        let Some(mut body) = body.filter(|_| target.kind.group == "rbac.authorization.k8s.io") else {
            return Ok(Verdict::Allowed);
        };
        for field in ["uid", "resourceVersion", "labels", "annotations"] {
            json::remove(&mut body, &["metadata", field]);
        }
        match self.api.try_create_as(&user, target, &body).await {
            Ok(_) | Err(Error::Exists) => Ok(Verdict::Allowed),
            Err(error) if error.has_code(403) => {
                Ok(Verdict::Denied(format!("{user} is not allowed to grant what {target} grants: {error}")))
            }
            Err(error) => Err(error),
        }
    }

    async fn may(
        &self,
        account: &ExecutorServiceAccount,
        verb: &'static str,
        target: &Target,
    ) -> Result<bool> {
        let (question, epoch) = ((account.clone(), verb, target.id()), self.epoch());
        let is_fresh = |at: &Instant| at.elapsed() < PERMISSION_LIFETIME;
        if self.granted.as_ref().is_some_and(|granted| granted.lock().get(&question).is_some_and(is_fresh)) {
            return Ok(true);
        }
        let Target { kind, key } = target;
        let own_group = format!("system:serviceaccounts:{}", account.namespace);
        let review = json!({"spec": {
            "user": user(account),
            "groups": ["system:serviceaccounts", "system:authenticated", own_group],
            "resourceAttributes": {
                "verb": verb,
                "group": kind.group,
                "version": kind.version,
                "resource": kind.plural,
                "namespace": key.namespace,
                "name": key.name,
            },
        }});
        let reviews = Target::new(Kind::of::<SubjectAccessReview>(false), "", "");
        let answer: Value = self.api.create(&reviews, &review, Mode::Write).await?.view()?;
        let allowed = answer["status"]["allowed"] == true;
        if let Some(granted) = self.granted.as_ref().filter(|_| allowed && epoch == self.epoch()) {
            let mut granted = granted.lock();
            if granted.len() == granted.capacity() {
                granted.retain(|_, at| is_fresh(at));
            }
            granted.insert(question, Instant::now());
        }
        Ok(allowed)
    }
}

fn user(account: &ExecutorServiceAccount) -> String {
    format!("system:serviceaccount:{}:{}", account.namespace, account.name)
}

#[cfg(test)]
mod tests;
