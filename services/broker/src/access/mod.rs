//! Who is calling, and whether they may.
//!
//! What RBAC grants is read from a copy of it, so a fleet costs no reviews. The API server is asked about
//! everything else, and about tokens, and its answers are remembered.

mod policy;
mod rbac;
mod rights;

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

use self::policy::Policy;
pub(crate) use self::rights::Right;

/// How long a right that another authorizer than RBAC withdraws can still be used, as with the kubelet.
const GRANT_LIFETIME: Duration = Duration::from_secs(5 * 60);
const TOKEN_LIFETIME: Duration = Duration::from_secs(60);
/// How long a refusal is believed, and any verdict once RBAC has changed.
const MOMENT: Duration = Duration::from_secs(1);
const CONCURRENT_REVIEWS: usize = 32;
/// Less than a client waits for its call, so that it hears why, and comes back after its backoff.
const TURN_PATIENCE: Duration = Duration::from_secs(20);
const MAX_REMEMBERED: usize = 1_000_000;

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Identity {
    pub user: String,
    pub groups: Vec<String>,
    /// A token has these too, and another authorizer may decide by them.
    uid: Option<String>,
    extra: Option<BTreeMap<String, Vec<String>>>,
    /// The cluster that its join token was made for.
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

    fn question(&self, cluster: &str, right: &Right) -> SubjectAccessReviewSpec {
        SubjectAccessReviewSpec {
            user: Some(self.user.clone()),
            groups: Some(self.groups.clone()),
            uid: self.uid.clone(),
            extra: self.extra.clone(),
            resource_attributes: Some(right.attributes(cluster)),
            non_resource_attributes: None,
        }
    }

    /// An agent may create and read signing requests anywhere, so RBAC alone would not keep it at home.
    fn is_agent_of_another(&self, cluster: &str) -> bool {
        let prefixes = agent_groups("");
        let named =
            self.groups.iter().filter_map(|group| prefixes.iter().find_map(|it| group.strip_prefix(it)));
        let own: Vec<_> = named.filter(|name| check_cluster_name(name).is_ok()).collect();
        !own.is_empty() && !own.contains(&cluster)
    }
}

/// What a call shows about its sender. The token is tried first.
pub(crate) struct Credentials {
    pub token: Option<String>,
    pub certified: Option<Arc<Identity>>,
}

pub(crate) struct Access {
    client: Client,
    /// Anyone can have a token reviewed, so those wait apart from callers who are known.
    identifying: Turns,
    authorizing: Turns,
    /// By the hash of the token.
    tokens: Memory<[u8; 32], Option<Arc<Identity>>>,
    /// By the hash of the identity, the cluster and the rights.
    verdicts: Memory<[u8; 32], bool>,
    policy: Policy,
    /// For a hub on which another authorizer can refuse what RBAC grants.
    always_reviews: bool,
}

impl Access {
    pub(crate) fn new(client: Client, always_reviews: bool) -> Self {
        let (identifying, authorizing, tokens, verdicts, policy) = Default::default();
        Self { client, identifying, authorizing, tokens, verdicts, policy, always_reviews }
    }

    /// `listed` waits from this call until RBAC has been read.
    pub(crate) fn follow(&self, listed: &Readiness) -> impl Future + use<'_> {
        self.policy.follow(&self.client, listed)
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

    /// Passes if the caller has any one of `rights` for the cluster.
    pub(crate) async fn require(
        &self,
        who: &Identity,
        cluster: &str,
        rights: &[Right],
    ) -> Result<(), Status> {
        if let Some(name) = who.invited_as.as_ref().filter(|name| *name != cluster) {
            return Err(Status::permission_denied(format!("this join token is for the cluster {name}")));
        }
        if !who.is_agent_of_another(cluster) && self.verdict(who, cluster, rights).await? {
            return Ok(());
        }
        let right = rights.first().map(Right::to_string).unwrap_or_default();
        Err(Status::permission_denied(format!("{} may not {right} for the cluster {cluster}", who.user)))
    }

    async fn verdict(&self, who: &Identity, cluster: &str, rights: &[Right]) -> Result<bool, Status> {
        if !self.always_reviews && self.policy.grants(who, cluster, rights) {
            return Ok(true);
        }
        let question = Sha256::digest(format!("{who:?} {cluster:?} {rights:?}")).into();
        if let Some((allowed, asked)) = self.verdicts.get(&question) {
            let is_lasting = allowed && self.policy.has_stood_since(asked);
            if asked.elapsed() < if is_lasting { GRANT_LIFETIME } else { MOMENT } {
                return Ok(allowed);
            }
        }
        let asked = Instant::now();
        let mut allowed = false;
        for right in rights {
            allowed = allowed || Box::pin(self.review(who, cluster, right)).await?;
        }
        self.verdicts.set(question, allowed, asked);
        Ok(allowed)
    }

    async fn review(&self, who: &Identity, cluster: &str, right: &Right) -> Result<bool, Status> {
        let spec = who.question(cluster, right);
        let _turn = self.authorizing.take().await?;
        let review = SubjectAccessReview { spec, ..SubjectAccessReview::default() };
        let review = Api::all(self.client.clone()).create(&PostParams::default(), &review).await;
        Ok(review.map_err(|error| unanswered(&error))?.status.is_some_and(|it| it.allowed))
    }

    async fn bearer(&self, token: &str) -> Result<Option<Arc<Identity>>, Status> {
        let hash = Sha256::digest(token).into();
        let earlier = self.tokens.get(&hash);
        if let Some((who, asked)) = earlier.clone()
            && asked.elapsed() < if who.is_some() { TOKEN_LIFETIME } else { MOMENT }
        {
            return Ok(who);
        }
        // A token that was good does not queue behind those that anybody can make up.
        let turns = if matches!(earlier, Some((Some(_), _))) { &self.authorizing } else { &self.identifying };
        let asked = Instant::now();
        let who = Box::pin(self.review_token(token, turns)).await?;
        self.tokens.set(hash, who.clone(), asked);
        Ok(who)
    }

    async fn review_token(&self, token: &str, turns: &Turns) -> Result<Option<Arc<Identity>>, Status> {
        let spec = TokenReviewSpec { token: Some(token.to_owned()), audiences: None };
        let _turn = turns.take().await?;
        let review = TokenReview { spec, ..TokenReview::default() };
        let review = Api::all(self.client.clone()).create(&PostParams::default(), &review).await;
        let status = review.map_err(|error| unanswered(&error))?.status;
        let user = status.filter(|it| it.authenticated == Some(true)).and_then(|it| it.user);
        let Some(mut who) = user.map(Identity::of_token) else { return Ok(None) };
        let invited_as = join_token::cluster_of(&self.client, &who.user, who.extra.as_ref()).await;
        who.invited_as = invited_as.map_err(|error| unanswered(&error))?;
        Ok(Some(Arc::new(who)))
    }
}

/// The caller is not known yet, so the cause stays in the log.
fn unanswered(error: &kube::Error) -> Status {
    tracing::warn!(%error, "cannot review a caller");
    Status::unavailable("the hub's API server did not answer a review of the caller")
}

/// The reviews that may be under way at once.
struct Turns(Semaphore);

impl Default for Turns {
    fn default() -> Self {
        Self(Semaphore::new(CONCURRENT_REVIEWS))
    }
}

impl Turns {
    async fn take(&self) -> Result<SemaphorePermit<'_>, Status> {
        let turn = timeout(TURN_PATIENCE, self.0.acquire()).await.ok().and_then(Result::ok);
        turn.ok_or_else(|| Status::unavailable("too many callers are waiting for the hub to review them"))
    }
}

/// Answers, each with the time that it was asked for.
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

    fn set(&self, key: K, value: V, asked: Instant) {
        let mut answers = self.0.lock();
        // Sweeping only when the table would grow keeps its cost in proportion to the insertions.
        if answers.len() == answers.capacity() {
            let is_full = answers.len() > MAX_REMEMBERED;
            answers.retain(|_, (_, asked)| !is_full && asked.elapsed() < GRANT_LIFETIME);
            let kept = answers.len();
            answers.reserve(kept / 2);
        }
        answers.insert(key, (value, asked));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_review_is_told_all_that_is_known_of_a_token() {
        let extra = Some([("scopes".to_owned(), vec!["read".to_owned()])].into());
        let who = Identity::of_token(UserInfo {
            uid: Some("1".into()),
            extra: extra.clone(),
            ..UserInfo::default()
        });
        let question = who.question("a", &Right::to_join_set("s"));
        assert_eq!((question.uid.as_deref(), question.extra), (Some("1"), extra));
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
            let groups = groups.split(' ').map(|it| it.replace('~', "system:open-cluster-management:"));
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
        let access = &Access::new(Client::new(allows, "default"), true);
        access.bearer("known").await.unwrap();
        tokio::time::advance(TOKEN_LIFETIME).await;
        let flood =
            (0..=CONCURRENT_REVIEWS).map(|it| Box::pin(async move { access.bearer(&it.to_string()).await }));
        let mut first = futures::future::select_all(flood);
        assert!(timeout(MOMENT, &mut first).await.is_err());
        let began = Instant::now();
        let who = access.bearer("known").await.unwrap().unwrap();
        access.require(&who, "a", &[Right::to_join_set("s")]).await.unwrap();
        assert_eq!(began.elapsed(), Duration::ZERO);
        assert_eq!(first.await.0.unwrap_err().code(), tonic::Code::Unavailable);
    }
}
