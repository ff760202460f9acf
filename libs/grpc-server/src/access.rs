//! Asks the API server what a caller may do, and remembers the answer briefly.

use std::fmt;
use std::time::Duration;

use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec,
};
use kube::api::PostParams;
use kube::{Api, Resource};
use tokio::sync::Semaphore;
use tonic::Status;

use crate::{Caller, SharedReads, errors};

/// How long a right that was withdrawn can still be used.
pub(crate) const REVIEW_LIFETIME: Duration = Duration::from_secs(5);
/// Each takes a connection. A flood of forged tokens must not become one on the API server.
const MAX_REVIEWS_AT_ONCE: usize = 32;
const TURN_PATIENCE: Duration = Duration::from_secs(30);
/// Kubernetes' own limit. It bounds what a caller can make the service remember.
const MAX_NAME_LENGTH: usize = 253;

/// One right, in the terms of Kubernetes' RBAC.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Access {
    verb: &'static str,
    group: String,
    resource: String,
    subresource: &'static str,
    namespace: String,
    name: String,
}

impl Access {
    /// To `verb` objects of the kind `K`. An empty namespace means all of them.
    pub fn to<K: Resource<DynamicType = ()>>(verb: &'static str, namespace: &str) -> Self {
        let group = K::group(&()).into_owned();
        let resource = K::plural(&()).into_owned();
        Self { verb, group, resource, namespace: namespace.to_owned(), ..Self::default() }
    }

    /// The same right on one object only.
    #[must_use]
    pub fn named(self, name: &str) -> Self {
        Self { name: name.to_owned(), ..self }
    }

    #[must_use]
    pub fn subresource(self, subresource: &'static str) -> Self {
        Self { subresource, ..self }
    }

    pub(crate) fn nothing() -> Self {
        Self::default()
    }

    fn review(&self) -> SelfSubjectAccessReview {
        let attributes = ResourceAttributes {
            verb: Some(self.verb.to_owned()),
            group: Some(self.group.clone()),
            resource: Some(self.resource.clone()),
            subresource: Some(self.subresource.to_owned()),
            namespace: Some(self.namespace.clone()),
            name: Some(self.name.clone()),
            ..ResourceAttributes::default()
        };
        let spec = SelfSubjectAccessReviewSpec {
            resource_attributes: Some(attributes),
            non_resource_attributes: None,
        };
        SelfSubjectAccessReview { spec, ..SelfSubjectAccessReview::default() }
    }
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.verb, self.resource)?;
        if !self.subresource.is_empty() {
            write!(f, "/{}", self.subresource)?;
        }
        if !self.name.is_empty() {
            write!(f, " named {}", self.name)?;
        }
        match self.namespace.as_str() {
            "" => write!(f, " across all namespaces"),
            namespace => write!(f, " in the namespace {namespace}"),
        }
    }
}

/// Recent verdicts by the hash of the token. Callers review themselves, so the service needs no
/// right to ask about others.
pub(crate) struct Reviews {
    verdicts: SharedReads<([u8; 32], Access), bool>,
    turns: Semaphore,
}

impl Default for Reviews {
    fn default() -> Self {
        Self { verdicts: SharedReads::default(), turns: Semaphore::new(MAX_REVIEWS_AT_ONCE) }
    }
}

impl Reviews {
    pub(crate) async fn verdict(&self, caller: &Caller, access: &Access) -> Result<bool, Status> {
        if access.name.len().max(access.namespace.len()) > MAX_NAME_LENGTH {
            return Err(Status::invalid_argument(format!("a name has at most {MAX_NAME_LENGTH} characters")));
        }
        let ask = || async {
            let _turn = tokio::time::timeout(TURN_PATIENCE, self.turns.acquire()).await.map_err(|_| {
                Status::unavailable(
                    "too many callers are waiting for the hub's API server to check their token",
                )
            })?;
            let reviews = Api::all(caller.client().clone());
            let review = reviews.create(&PostParams::default(), &access.review()).await;
            Ok(review.map_err(errors::from_kubernetes)?.status.is_some_and(|status| status.allowed))
        };
        self.verdicts.get((caller.token_hash(), access.clone()), REVIEW_LIFETIME, ask).await
    }
}
