//! Checks a caller's permissions with SelfSubjectAccessReviews, and caches the results briefly.

use std::fmt;
use std::time::Duration;

use futures::future::BoxFuture;
use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec,
};
use kube::api::PostParams;
use kube::{Api, Resource};
use tokio::sync::Semaphore;
use tonic::Status;

use crate::{Caller, SharedReads, errors};

/// How long a review's result is cached, and so how long a revoked permission can still be used.
pub(crate) const REVIEW_LIFETIME: Duration = Duration::from_secs(5);
/// Each review takes a connection. A flood of forged tokens must not become a flood of requests to the API server.
const MAX_CONCURRENT_REVIEWS: usize = 32;
/// How long a review may wait for a concurrency slot.
const SLOT_TIMEOUT: Duration = Duration::from_secs(30);
/// Kubernetes' own limit. It bounds the size of the cache keys that a caller can create.
const MAX_NAME_LENGTH: usize = 253;

/// One permission, in the terms of Kubernetes' RBAC.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Permission {
    verb: &'static str,
    group: String,
    resource: String,
    subresource: &'static str,
    namespace: String,
    name: String,
}

impl Permission {
    /// The permission to `verb` objects of the kind `K`. An empty namespace means all namespaces.
    pub fn to<K: Resource<DynamicType = ()>>(verb: &'static str, namespace: &str) -> Self {
        let group = K::group(&()).into_owned();
        let resource = K::plural(&()).into_owned();
        Self { verb, group, resource, namespace: namespace.to_owned(), ..Self::default() }
    }

    /// The same permission on one object only.
    #[must_use]
    pub fn named(self, name: &str) -> Self {
        Self { name: name.to_owned(), ..self }
    }

    #[must_use]
    pub fn subresource(self, subresource: &'static str) -> Self {
        Self { subresource, ..self }
    }

    pub(crate) fn empty() -> Self {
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

impl fmt::Display for Permission {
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

/// Recent review results, keyed by the token's hash and the permission. Each review is made with the caller's token, so
/// the service needs no permission to create SubjectAccessReviews.
pub(crate) struct AccessReviews {
    results: SharedReads<([u8; 32], Permission), bool>,
    slots: Semaphore,
}

impl Default for AccessReviews {
    fn default() -> Self {
        Self { results: SharedReads::default(), slots: Semaphore::new(MAX_CONCURRENT_REVIEWS) }
    }
}

impl AccessReviews {
    pub(crate) async fn is_allowed(&self, caller: &Caller, permission: &Permission) -> Result<bool, Status> {
        if permission.name.len().max(permission.namespace.len()) > MAX_NAME_LENGTH {
            return Err(Status::invalid_argument(format!(
                "a name or a namespace may have at most {MAX_NAME_LENGTH} characters"
            )));
        }
        let create_review = || self.review(caller, permission);
        self.results.get((caller.token_hash(), permission.clone()), REVIEW_LIFETIME, create_review).await
    }

    fn review<'a>(
        &'a self,
        caller: &'a Caller,
        permission: &'a Permission,
    ) -> BoxFuture<'a, Result<bool, Status>> {
        Box::pin(async {
            let _slot = tokio::time::timeout(SLOT_TIMEOUT, self.slots.acquire()).await.map_err(|_| {
                Status::unavailable(
                    "too many callers are waiting for the hub's API server to check their token",
                )
            })?;
            let reviews = Api::all(caller.client().clone());
            let review = reviews.create(&PostParams::default(), &permission.review()).await;
            Ok(review.map_err(errors::from_kubernetes)?.status.is_some_and(|status| status.allowed))
        })
    }
}
