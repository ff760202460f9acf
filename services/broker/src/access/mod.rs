//! Authenticates and authorizes agents.
//!
//! What RBAC grants is read from a cache of roles and bindings, so a fleet costs no SubjectAccessReviews. Everything
//! else, and every token, is reviewed by the API server, and the results are cached.

mod permissions;
mod rbac;
mod rbac_cache;

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, UserInfo};
use k8s_openapi::api::authorization::v1::{SubjectAccessReview, SubjectAccessReviewSpec};
use kube::api::PostParams;
use kube::{Api, Client};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, timeout};
use tonic::Status;
use windrose_api::cluster::{agent_groups, check_cluster_name};
use windrose_grpc_server::join_token;
use windrose_telemetry::Readiness;

pub(crate) use self::permissions::Right;
use self::rbac_cache::Policy;

/// How long a permission stays usable after an authorizer other than RBAC has revoked it, as with the kubelet.
const GRANT_LIFETIME: Duration = Duration::from_secs(5 * 60);
const TOKEN_LIFETIME: Duration = Duration::from_secs(60);
/// How long a denial is cached, and any result once RBAC may have revoked something.
const MOMENT: Duration = Duration::from_secs(1);
const CONCURRENT_REVIEWS: usize = 32;
/// Shorter than a client's own timeout, so that the client gets the reason, and retries after its backoff.
const TURN_PATIENCE: Duration = Duration::from_secs(20);
const MAX_REMEMBERED: usize = 1_000_000;

/// An authenticated caller.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Identity {
    pub user: String,
    pub groups: Vec<String>,
    /// Only a token has a uid and extras. An authorizer other than RBAC may decide by them.
    uid: Option<String>,
    extra: Option<BTreeMap<String, Vec<String>>>,
    /// The cluster that the caller's join token was made for.
    invited_as: Option<String>,
}

impl Identity {
    pub(crate) fn new(user: String, groups: Vec<String>) -> Arc<Self> {
        Arc::new(Self { user, groups, uid: None, extra: None, invited_as: None })
    }

    fn of_token(UserInfo { username, groups, uid, extra }: UserInfo) -> Self {
        Self {
            user: username.unwrap_or_default(),
            groups: groups.unwrap_or_default(),
            uid,
            extra,
            invited_as: None,
        }
    }

    fn question(&self, cluster: &str, permission: &Right) -> SubjectAccessReviewSpec {
        SubjectAccessReviewSpec {
            user: Some(self.user.clone()),
            groups: Some(self.groups.clone()),
            uid: self.uid.clone(),
            extra: self.extra.clone(),
            resource_attributes: Some(permission.attributes(cluster)),
            non_resource_attributes: None,
        }
    }

    /// Whether the caller is the agent of some other cluster. An agent may create and read signing requests of any
    /// cluster, so RBAC alone would not confine it to its own.
    fn is_agent_of_another(&self, cluster: &str) -> bool {
        let prefixes = agent_groups("");
        let named = self
            .groups
            .iter()
            .filter_map(|group| prefixes.iter().find_map(|prefix| group.strip_prefix(prefix)));
        let own: Vec<_> = named.filter(|name| check_cluster_name(name).is_ok()).collect();
        !own.is_empty() && !own.contains(&cluster)
    }
}

/// The credentials that came with a call. The token is tried first.
pub(crate) struct Credentials {
    pub token: Option<String>,
    pub certified: Option<Arc<Identity>>,
}

/// Authenticates callers, and checks their permissions for a cluster.
pub(crate) struct Access {
    client: Client,
    /// Anyone can make the broker review a token, so new tokens queue apart from the reviews for known callers.
    identifying: Turns,
    authorizing: Turns,
    /// The results of TokenReviews, by the hash of the token.
    tokens: Memory<[u8; 32], Option<Arc<Identity>>>,
    /// The results of SubjectAccessReviews, by the hash of the identity, the cluster and the permissions.
    verdicts: Memory<[u8; 32], bool>,
    policy: Policy,
    /// Ignores what the RBAC cache grants. For a hub on which another authorizer can deny that.
    always_reviews: bool,
}

impl Access {
    pub(crate) fn new(client: Client, always_reviews: bool) -> Self {
        let (unknown_token_limiter, known_caller_limiter, tokens, access_reviews, rbac) = Default::default();
        Self {
            client,
            identifying: unknown_token_limiter,
            authorizing: known_caller_limiter,
            tokens,
            verdicts: access_reviews,
            policy: rbac,
            always_reviews,
        }
    }

    /// Watches RBAC. `synced` is unready from this call until the initial lists are cached.
    pub(crate) fn follow(&self, synced: &Readiness) -> impl Future + use<'_> {
        self.policy.follow(&self.client, synced)
    }

    /// Whether anyone may have lost a permission since that time.
    pub(crate) fn has_narrowed_since(&self, time: Instant) -> bool {
        self.policy.has_narrowed_since(time)
    }

    pub(crate) async fn identify(&self, credentials: &Credentials) -> Result<Arc<Identity>, Status> {
        let bearer = match &credentials.token {
            Some(token) => self.bearer(token).await?,
            None => None,
        };
        let known = bearer.or_else(|| credentials.certified.clone());
        known.ok_or_else(|| Status::unauthenticated("give a valid bearer token or client certificate"))
    }

    /// Succeeds if the caller has any one of `permissions` for the cluster.
    pub(crate) async fn require(
        &self,
        identity: &Identity,
        cluster: &str,
        permissions: &[Right],
    ) -> Result<(), Status> {
        if let Some(name) = identity.invited_as.as_ref().filter(|name| *name != cluster) {
            return Err(Status::permission_denied(format!("this join token is for the cluster {name}")));
        }
        if !identity.is_agent_of_another(cluster) && self.verdict(identity, cluster, permissions).await? {
            return Ok(());
        }
        let permission = permissions.first().map(Right::to_string).unwrap_or_default();
        Err(Status::permission_denied(format!(
            "{} may not {permission} for the cluster {cluster}",
            identity.user
        )))
    }

    async fn verdict(
        &self,
        identity: &Identity,
        cluster: &str,
        permissions: &[Right],
    ) -> Result<bool, Status> {
        if !self.always_reviews && self.policy.grants(identity, cluster, permissions) {
            return Ok(true);
        }
        let hash = Sha256::digest(format!("{identity:?} {cluster:?} {permissions:?}")).into();
        if let Some((allowed, requested_at)) = self.verdicts.get(&hash) {
            let is_lasting = allowed && self.policy.has_stood_since(requested_at);
            if requested_at.elapsed() < if is_lasting { GRANT_LIFETIME } else { MOMENT } {
                return Ok(allowed);
            }
        }
        let requested_at = Instant::now();
        let mut allowed = false;
        for permission in permissions {
            allowed = allowed || Box::pin(self.review(identity, cluster, permission)).await?;
        }
        self.verdicts.set(hash, allowed, requested_at);
        Ok(allowed)
    }

    async fn review(&self, identity: &Identity, cluster: &str, permission: &Right) -> Result<bool, Status> {
        let spec = identity.question(cluster, permission);
        let _permit = self.authorizing.take().await?;
        let review = SubjectAccessReview { spec, ..SubjectAccessReview::default() };
        let review = Api::all(self.client.clone()).create(&PostParams::default(), &review).await;
        Ok(review.map_err(|error| unanswered(&error))?.status.is_some_and(|status| status.allowed))
    }

    async fn bearer(&self, token: &str) -> Result<Option<Arc<Identity>>, Status> {
        let hash = Sha256::digest(token).into();
        let earlier = self.tokens.get(&hash);
        if let Some((identity, requested_at)) = earlier.clone()
            && requested_at.elapsed() < if identity.is_some() { TOKEN_LIFETIME } else { MOMENT }
        {
            return Ok(identity);
        }
        // A token that was valid before does not queue behind unknown tokens, which anybody can make up.
        let limiter =
            if matches!(earlier, Some((Some(_), _))) { &self.authorizing } else { &self.identifying };
        let requested_at = Instant::now();
        let identity = Box::pin(self.review_token(token, limiter)).await?;
        self.tokens.set(hash, identity.clone(), requested_at);
        Ok(identity)
    }

    async fn review_token(&self, token: &str, limiter: &Turns) -> Result<Option<Arc<Identity>>, Status> {
        let spec = TokenReviewSpec { token: Some(token.to_owned()), audiences: None };
        let _permit = limiter.take().await?;
        let review = TokenReview { spec, ..TokenReview::default() };
        let review = Api::all(self.client.clone()).create(&PostParams::default(), &review).await;
        let status = review.map_err(|error| unanswered(&error))?.status;
        let user = status.filter(|status| status.authenticated == Some(true)).and_then(|status| status.user);
        let Some(mut identity) = user.map(Identity::of_token) else { return Ok(None) };
        let join_token_cluster =
            join_token::cluster_of(&self.client, &identity.user, identity.extra.as_ref()).await;
        identity.invited_as = join_token_cluster.map_err(|error| unanswered(&error))?;
        Ok(Some(Arc::new(identity)))
    }
}

/// The error for a review that the API server did not answer. The caller is not trusted yet, so the cause is only
/// logged.
fn unanswered(error: &kube::Error) -> Status {
    tracing::warn!(%error, "cannot review a caller");
    Status::unavailable("the hub's API server did not answer a review of the caller")
}

/// Limits how many reviews run at once.
struct Turns(Semaphore);

impl Default for Turns {
    fn default() -> Self {
        Self(Semaphore::new(CONCURRENT_REVIEWS))
    }
}

impl Turns {
    async fn take(&self) -> Result<SemaphorePermit<'_>, Status> {
        let permit = timeout(TURN_PATIENCE, self.0.acquire()).await.ok().and_then(Result::ok);
        permit.ok_or_else(|| Status::unavailable("too many callers are waiting for the hub to review them"))
    }
}

/// The results of reviews, each with the time at which its review was requested.
struct Memory<K, V>(Mutex<HashMap<K, (V, Instant)>>);

impl<K, V> Default for Memory<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash, V: Clone> Memory<K, V> {
    fn get(&self, key: &K) -> Option<(V, Instant)> {
        self.0.lock().get(key).cloned()
    }

    fn set(&self, key: K, value: V, requested_at: Instant) {
        let mut results = self.0.lock();
        // Sweeping only when the table would grow keeps its cost in proportion to the insertions.
        if results.len() == results.capacity() {
            let is_full = results.len() > MAX_REMEMBERED;
            results.retain(|_, (_, requested_at)| !is_full && requested_at.elapsed() < GRANT_LIFETIME);
            let kept = results.len();
            results.reserve(kept / 2);
        }
        results.insert(key, (value, requested_at));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_review_is_told_all_that_is_known_of_a_token() {
        let extra = Some([("scopes".to_owned(), vec!["read".to_owned()])].into());
        let identity = Identity::of_token(UserInfo {
            uid: Some("1".into()),
            extra: extra.clone(),
            ..UserInfo::default()
        });
        let spec = identity.question("a", &Right::to_join_set("s"));
        assert_eq!((spec.uid.as_deref(), spec.extra), (Some("1"), extra));
    }

    #[test]
    fn an_agent_is_known_by_the_group_of_its_cluster() {
        for (groups, is_foreign) in [
            ("~a ~managed-clusters", false),
            ("~b ~managed-clusters", true),
            ("open-cluster-management:b", true),
            ("~managed-clusters system:bootstrappers", false),
            ("~cluster:b:addon:x", false),
        ] {
            let groups = groups.split(' ').map(|group| group.replace('~', "system:open-cluster-management:"));
            assert_eq!(Identity::new("u".into(), groups.collect()).is_agent_of_another("a"), is_foreign);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_flood_of_tokens_is_refused_in_time_and_holds_up_no_known_caller() {
        let allows = tower::service_fn(async |request: http::Request<kube::client::Body>| {
            let is_for_a_token = request.uri().path().ends_with("tokenreviews");
            if is_for_a_token && !request.into_body().collect_bytes().await.unwrap().ends_with(b"known\"}}") {
                std::future::pending::<()>().await;
            }
            let status =
                serde_json::json!({"allowed": true, "authenticated": true, "user": {"username": "u"}});
            let review =
                serde_json::json!({"metadata": {}, "spec": {}, "status": status}).to_string().into_bytes();
            Ok::<_, std::io::Error>(http::Response::new(kube::client::Body::from(review)))
        });
        let authorizer = &Access::new(Client::new(allows, "default"), true);
        authorizer.bearer("known").await.unwrap();
        tokio::time::advance(TOKEN_LIFETIME).await;
        let flood = (0..=CONCURRENT_REVIEWS)
            .map(|number| Box::pin(async move { authorizer.bearer(&number.to_string()).await }));
        let mut first = futures::future::select_all(flood);
        assert!(timeout(MOMENT, &mut first).await.is_err());
        let began = Instant::now();
        let identity = authorizer.bearer("known").await.unwrap().unwrap();
        authorizer.require(&identity, "a", &[Right::to_join_set("s")]).await.unwrap();
        assert_eq!(began.elapsed(), Duration::ZERO);
        assert_eq!(first.await.0.unwrap_err().code(), tonic::Code::Unavailable);
    }
}
