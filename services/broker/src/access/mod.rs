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
use windrose_controller::ErrorExt;
use windrose_grpc_server::join_token;
use windrose_telemetry::Readiness;

pub(crate) use self::permissions::AgentPermission;
use self::rbac_cache::RbacCache;

/// How long a permission stays usable after an authorizer other than RBAC has revoked it, as with the kubelet.
const GRANT_LIFETIME: Duration = Duration::from_secs(5 * 60);
const TOKEN_LIFETIME: Duration = Duration::from_secs(60);
/// How long a denial is cached, and any result once RBAC may have revoked something.
const SHORT_LIFETIME: Duration = Duration::from_secs(1);
const CONCURRENT_REVIEWS: usize = 32;
/// Shorter than a client's own timeout, so that the client gets the reason, and retries after its backoff.
const REVIEW_WAIT_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_CACHED_REVIEWS: usize = 1_000_000;

/// An authenticated caller.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct CallerIdentity {
    pub user: String,
    pub groups: Vec<String>,
    /// Only a token has a uid and extras. An authorizer other than RBAC may decide by them.
    uid: Option<String>,
    extra: Option<BTreeMap<String, Vec<String>>>,
    /// The cluster that the caller's join token was made for.
    join_token_cluster: Option<String>,
}

impl CallerIdentity {
    pub(crate) fn new(user: String, groups: Vec<String>) -> Arc<Self> {
        Arc::new(Self { user, groups, uid: None, extra: None, join_token_cluster: None })
    }

    fn of_token(UserInfo { username, groups, uid, extra }: UserInfo) -> Self {
        Self {
            user: username.unwrap_or_default(),
            groups: groups.unwrap_or_default(),
            uid,
            extra,
            join_token_cluster: None,
        }
    }

    fn review_spec(&self, cluster: &str, permission: &AgentPermission) -> SubjectAccessReviewSpec {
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
pub(crate) struct CallerCredentials {
    pub token: Option<String>,
    pub certificate_identity: Option<Arc<CallerIdentity>>,
}

/// Authenticates callers, and checks their permissions for a cluster.
pub(crate) struct AgentAuthorizer {
    client: Client,
    /// Anyone can make the broker review a token, so new tokens queue apart from the reviews for known callers.
    unknown_token_limiter: ReviewLimiter,
    known_caller_limiter: ReviewLimiter,
    /// The results of TokenReviews, by the hash of the token.
    tokens: ReviewCache<[u8; 32], Option<Arc<CallerIdentity>>>,
    /// The results of SubjectAccessReviews, by the hash of the identity, the cluster and the permissions.
    access_reviews: ReviewCache<[u8; 32], bool>,
    rbac: RbacCache,
    /// Ignores what the RBAC cache grants. For a hub on which another authorizer can deny that.
    always_reviews: bool,
}

impl AgentAuthorizer {
    pub(crate) fn new(client: Client, always_reviews: bool) -> Self {
        Self {
            client,
            unknown_token_limiter: Default::default(),
            known_caller_limiter: Default::default(),
            tokens: Default::default(),
            access_reviews: Default::default(),
            rbac: Default::default(),
            always_reviews,
        }
    }

    /// Watches RBAC. `synced` is unready from this call until the initial lists are cached.
    pub(crate) fn run(&self, synced: &Readiness) -> impl Future + use<'_> {
        self.rbac.run(&self.client, synced)
    }

    /// Whether anyone may have lost a permission since that time.
    pub(crate) fn has_revoked_since(&self, time: Instant) -> bool {
        self.rbac.has_revoked_since(time)
    }

    pub(crate) async fn authenticate(
        &self,
        credentials: &CallerCredentials,
    ) -> Result<Arc<CallerIdentity>, Status> {
        let bearer = match &credentials.token {
            Some(token) => self.authenticate_token(token).await?,
            None => None,
        };
        let known = bearer.or_else(|| credentials.certificate_identity.clone());
        known.ok_or_else(|| Status::unauthenticated("give a valid bearer token or client certificate"))
    }

    /// Succeeds if the caller has any one of `permissions` for the cluster.
    pub(crate) async fn authorize(
        &self,
        identity: &CallerIdentity,
        cluster: &str,
        permissions: &[AgentPermission],
    ) -> Result<(), Status> {
        if let Some(name) = identity.join_token_cluster.as_ref().filter(|name| *name != cluster) {
            return Err(Status::permission_denied(format!("this join token is for the cluster {name}")));
        }
        if !identity.is_agent_of_another(cluster) && self.is_allowed(identity, cluster, permissions).await? {
            return Ok(());
        }
        let permission = permissions.first().map(AgentPermission::to_string).unwrap_or_default();
        Err(Status::permission_denied(format!(
            "{} may not {permission} for the cluster {cluster}",
            identity.user
        )))
    }

    async fn is_allowed(
        &self,
        identity: &CallerIdentity,
        cluster: &str,
        permissions: &[AgentPermission],
    ) -> Result<bool, Status> {
        if !self.always_reviews && self.rbac.grants(identity, cluster, permissions) {
            return Ok(true);
        }
        let hash = Sha256::digest(format!("{identity:?} {cluster:?} {permissions:?}")).into();
        if let Some((allowed, requested_at)) = self.access_reviews.get(&hash) {
            let is_lasting = allowed && self.rbac.has_revoked_nothing_since(requested_at);
            if requested_at.elapsed() < if is_lasting { GRANT_LIFETIME } else { SHORT_LIFETIME } {
                return Ok(allowed);
            }
        }
        let requested_at = Instant::now();
        let mut allowed = false;
        for permission in permissions {
            allowed = allowed || Box::pin(self.review_access(identity, cluster, permission)).await?;
        }
        self.access_reviews.set(hash, allowed, requested_at);
        Ok(allowed)
    }

    async fn review_access(
        &self,
        identity: &CallerIdentity,
        cluster: &str,
        permission: &AgentPermission,
    ) -> Result<bool, Status> {
        let spec = identity.review_spec(cluster, permission);
        let _permit = self.known_caller_limiter.acquire().await?;
        let review = SubjectAccessReview { spec, ..SubjectAccessReview::default() };
        let review = Api::all(self.client.clone()).create(&PostParams::default(), &review).await;
        Ok(review.map_err(|error| review_failed(&error))?.status.is_some_and(|status| status.allowed))
    }

    async fn authenticate_token(&self, token: &str) -> Result<Option<Arc<CallerIdentity>>, Status> {
        let hash = Sha256::digest(token).into();
        let earlier = self.tokens.get(&hash);
        if let Some((identity, requested_at)) = earlier.clone()
            && requested_at.elapsed() < if identity.is_some() { TOKEN_LIFETIME } else { SHORT_LIFETIME }
        {
            return Ok(identity);
        }
        // A token that was valid before does not queue behind unknown tokens, which anybody can make up.
        let limiter = if matches!(earlier, Some((Some(_), _))) {
            &self.known_caller_limiter
        } else {
            &self.unknown_token_limiter
        };
        let requested_at = Instant::now();
        let identity = Box::pin(self.review_token(token, limiter)).await?;
        self.tokens.set(hash, identity.clone(), requested_at);
        Ok(identity)
    }

    async fn review_token(
        &self,
        token: &str,
        limiter: &ReviewLimiter,
    ) -> Result<Option<Arc<CallerIdentity>>, Status> {
        let spec = TokenReviewSpec { token: Some(token.to_owned()), audiences: None };
        let _permit = limiter.acquire().await?;
        let review = TokenReview { spec, ..TokenReview::default() };
        let review = Api::all(self.client.clone()).create(&PostParams::default(), &review).await;
        let status = review.map_err(|error| review_failed(&error))?.status;
        let user = status.filter(|status| status.authenticated == Some(true)).and_then(|status| status.user);
        let Some(mut identity) = user.map(CallerIdentity::of_token) else { return Ok(None) };
        let join_token_cluster =
            join_token::cluster_of(&self.client, &identity.user, identity.extra.as_ref()).await;
        identity.join_token_cluster = join_token_cluster.map_err(|error| review_failed(&error))?;
        Ok(Some(Arc::new(identity)))
    }
}

/// The error for a review that the API server did not answer. The caller is not trusted yet, so the cause is only
/// logged.
fn review_failed(error: &kube::Error) -> Status {
    tracing::warn!(error = error.one_line(), "cannot review a caller");
    Status::unavailable("the hub's API server did not answer a review of the caller")
}

/// Limits how many reviews run at once.
struct ReviewLimiter(Semaphore);

impl Default for ReviewLimiter {
    fn default() -> Self {
        Self(Semaphore::new(CONCURRENT_REVIEWS))
    }
}

impl ReviewLimiter {
    async fn acquire(&self) -> Result<SemaphorePermit<'_>, Status> {
        let permit = timeout(REVIEW_WAIT_TIMEOUT, self.0.acquire()).await.ok().and_then(Result::ok);
        permit.ok_or_else(|| Status::unavailable("too many callers are waiting for the hub to review them"))
    }
}

/// The results of reviews, each with the time at which its review was requested.
struct ReviewCache<K, V>(Mutex<HashMap<K, (V, Instant)>>);

impl<K, V> Default for ReviewCache<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash, V: Clone> ReviewCache<K, V> {
    fn get(&self, key: &K) -> Option<(V, Instant)> {
        self.0.lock().get(key).cloned()
    }

    fn set(&self, key: K, value: V, requested_at: Instant) {
        let mut results = self.0.lock();
        // Sweeping only when the table would grow keeps its cost in proportion to the insertions.
        if results.len() == results.capacity() {
            let is_full = results.len() > MAX_CACHED_REVIEWS;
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
        let identity = CallerIdentity::of_token(UserInfo {
            uid: Some("1".into()),
            extra: extra.clone(),
            ..UserInfo::default()
        });
        let spec = identity.review_spec("a", &AgentPermission::to_join_cluster_set("s"));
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
            assert_eq!(
                CallerIdentity::new("u".into(), groups.collect()).is_agent_of_another("a"),
                is_foreign
            );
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
        let authorizer = &AgentAuthorizer::new(Client::new(allows, "default"), true);
        authorizer.authenticate_token("known").await.unwrap();
        tokio::time::advance(TOKEN_LIFETIME).await;
        let flood = (0..=CONCURRENT_REVIEWS)
            .map(|number| Box::pin(async move { authorizer.authenticate_token(&number.to_string()).await }));
        let mut first = futures::future::select_all(flood);
        assert!(timeout(SHORT_LIFETIME, &mut first).await.is_err());
        let began = Instant::now();
        let identity = authorizer.authenticate_token("known").await.unwrap().unwrap();
        authorizer.authorize(&identity, "a", &[AgentPermission::to_join_cluster_set("s")]).await.unwrap();
        assert_eq!(began.elapsed(), Duration::ZERO);
        assert_eq!(first.await.0.unwrap_err().code(), tonic::Code::Unavailable);
    }
}
