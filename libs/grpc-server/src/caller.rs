//! Who is calling, and a Kubernetes client that acts with only that caller's permissions.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::ensure;
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderValue, Request};
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use kube::api::PostParams;
use kube::client::Body;
use kube::{Api, Client, Config};
use sha2::{Digest, Sha256};
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tower::{BoxError, ServiceBuilder};
use windrose_telemetry::{Readiness, TraceParent};

use crate::errors;
use crate::permission::{AccessReviews, Permission};

/// How long the API server may take to begin its response to one request made for a caller.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a call may wait for the caches of a service that is starting.
const CACHE_SYNC_TIMEOUT: Duration = Duration::from_secs(5);
const BEARER: &[u8] = b"Bearer ";

/// The `authorization` header, if it holds a bearer token.
pub fn bearer_token(headers: &HeaderMap) -> Result<HeaderValue, Status> {
    let is_bearer = |header: &&HeaderValue| {
        let parts = header.as_bytes().split_at_checked(BEARER.len());
        // The API server takes a request whose token is empty for an anonymous one.
        parts.is_some_and(|(scheme, token)| {
            scheme.eq_ignore_ascii_case(BEARER) && !token.is_empty() && token.iter().all(u8::is_ascii_graphic)
        })
    };
    let mut header = headers.get(AUTHORIZATION).filter(is_bearer).cloned().ok_or_else(|| {
        Status::unauthenticated(
            "send a Kubernetes token for the hub in the header `authorization: Bearer <token>`",
        )
    })?;
    header.set_sensitive(true);
    Ok(header)
}

/// Authenticates requests, and returns a [`Caller`] for each. Cheap to clone.
#[derive(Clone)]
pub struct Callers(Arc<CallerContext>);

/// What all the callers of one service share.
struct CallerContext {
    /// Has no credentials. A client certificate on the connection would outrank the caller's token.
    anonymous: Client,
    reviews: AccessReviews,
    readiness: Readiness,
    shutdown: CancellationToken,
}

/// The sender of a request, whose token the hub's API server has accepted.
#[derive(Clone)]
pub struct Caller {
    token: HeaderValue,
    /// Created on first use: a client starts a task, and a response from a cache needs no client.
    client: OnceLock<Client>,
    token_hash: [u8; 32],
    context: Arc<CallerContext>,
}

impl Callers {
    pub(crate) fn new(
        mut config: Config,
        readiness: Readiness,
        shutdown: CancellationToken,
    ) -> anyhow::Result<Self> {
        ensure!(
            config.cluster_url.scheme_str() == Some("https") && !config.accept_invalid_certs,
            "callers' tokens are passed to {}, so the kubeconfig must use https and verify the certificate",
            config.cluster_url
        );
        config.auth_info = kube::config::AuthInfo::default();
        // Callers retry for themselves. This client speaks HTTP/1.1 on purpose: the API server
        // closes an HTTP/2 connection that carries a bad token, with everyone's requests on it.
        let anonymous = windrose_controller::connect_http1(&config)?;
        Ok(Self(Arc::new(CallerContext {
            anonymous,
            reviews: AccessReviews::default(),
            readiness,
            shutdown,
        })))
    }

    /// Refuses a request with no token, or with one that the API server does not accept.
    pub async fn authenticate<T>(&self, request: tonic::Request<T>) -> Result<(Caller, T), Status> {
        let (metadata, _, message) = request.into_parts();
        let token = bearer_token(&metadata.into_headers())?;
        let caller = Caller {
            token_hash: Sha256::digest(token.as_bytes()).into(),
            token,
            client: OnceLock::new(),
            context: self.0.clone(),
        };
        // Any review shows whether the token is valid, whether the review allows or denies.
        caller.is_allowed(&Permission::empty()).await?;
        Ok((caller, message))
    }
}

fn with_token(anonymous: Client, token: HeaderValue) -> Client {
    let service = ServiceBuilder::new().timeout(RESPONSE_TIMEOUT).map_err(BoxError::from).service_fn(
        move |mut request: Request<Body>| {
            request.headers_mut().insert(AUTHORIZATION, token.clone());
            if let Some(parent) = TraceParent::of(&tracing::Span::current()) {
                parent.write_to(request.headers_mut());
            }
            let anonymous = anonymous.clone();
            async move { anonymous.send(request).await }
        },
    );
    Client::new(service, "default")
}

impl Caller {
    /// A client whose requests are authorized, admitted and audited as the caller's own.
    pub fn client(&self) -> &Client {
        self.client.get_or_init(|| with_token(self.context.anonymous.clone(), self.token.clone()))
    }

    /// The caller's name, as admission and the audit log see it.
    pub async fn username(&self) -> Result<String, Status> {
        let reviews = Api::<SelfSubjectReview>::all(self.client().clone());
        let review = reviews.create(&PostParams::default(), &SelfSubjectReview::default()).await;
        let name =
            review.map_err(errors::from_kubernetes)?.status.and_then(|status| status.user_info?.username);
        name.ok_or_else(|| Status::internal("the hub's API server does not say who the caller is"))
    }

    /// Whether the caller has the permission, by a review that is at most a few seconds old.
    pub async fn is_allowed(&self, permission: &Permission) -> Result<bool, Status> {
        self.context.reviews.is_allowed(self, permission).await
    }

    /// Call before responding from a cache. Refuses a caller who lacks the permission, and waits briefly for caches
    /// that have not synced yet.
    pub async fn require_and_wait_ready(&self, permission: &Permission) -> Result<(), Status> {
        self.require(permission).await?;
        tokio::time::timeout(CACHE_SYNC_TIMEOUT, self.context.readiness.ready()).await.map_err(|_| {
            let missing = self.context.readiness.waiting_for().join(", ");
            Status::unavailable(format!("this replica is not ready: it is waiting for {missing}"))
        })
    }

    pub async fn require(&self, permission: &Permission) -> Result<(), Status> {
        match self.is_allowed(permission).await? {
            true => Ok(()),
            false => Err(Status::permission_denied(format!("you may not {permission}"))),
        }
    }

    pub(crate) fn token_hash(&self) -> [u8; 32] {
        self.token_hash
    }

    pub(crate) fn shutdown(&self) -> &CancellationToken {
        &self.context.shutdown
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_bearer_token_with_content_passes() {
        for (header, passes) in [
            ("Bearer abc", true),
            ("bearer abc", true),
            ("Bearer", false),
            ("Bearer ", false),
            ("Bearer  abc", false),
            ("Basic abc", false),
        ] {
            let headers = HeaderMap::from_iter([(AUTHORIZATION, HeaderValue::from_static(header))]);
            assert_eq!(bearer_token(&headers).is_ok(), passes, "{header}");
        }
    }
}
