//! A manifest that could not be applied: when to try again, and what to tell the hub meanwhile.

use std::time::Duration;

use tokio::time::Instant;
use windrose_api::work::ALLOW_REPLACE_ANNOTATION;

use super::backoff::{RETRY, TRANSIENT_ERROR_TIMEOUT};
use crate::cluster::Error;
use crate::content::InvalidManifest;
use crate::status::ApplyState;

const RETRY_DENIED: Duration = Duration::from_secs(60);
/// How long a webhook that comes with the work may take to answer: its image is pulled, and its certificate made.
const WEBHOOK_STARTUP: Duration = Duration::from_secs(5 * 60);

/// Why a manifest could not be applied.
#[derive(Debug, thiserror::Error)]
pub(super) enum ApplyError {
    #[error(transparent)]
    Cluster(#[from] Error),
    #[error(transparent)]
    InvalidManifest(#[from] InvalidManifest),
    #[error("{0}")]
    Denied(String),
    #[error("{0} cannot be changed in place; {1}")]
    Immutable(String, RecreateBlocker),
    #[error("{0} already has this object, with a different manifest")]
    Conflict(String),
    #[error(
        "it was here before the app, with another {}, which stored data may need; pin the chart's to that with \
         --set-secret, or change it on this cluster first",
        .0.join(" and ")
    )]
    Generated(Vec<String>),
    #[error("the cluster does not store the field {0}; its feature gate may be off")]
    Dropped(String),
    /// The object must change first, and its watch will say when.
    #[error("{0}")]
    Waiting(String),
    #[error("waits for a webhook: {0}")]
    WebhookStarting(Error),
}

/// Why an object is not deleted and created again.
#[derive(Debug, thiserror::Error)]
pub(super) enum RecreateBlocker {
    #[error(
        "to have the object deleted and created again, give its manifest the annotation \
         {ALLOW_REPLACE_ANNOTATION}: \"true\""
    )]
    NotAllowed,
    #[error(
        "the object was there before Windrose, which replaces it only with --take-ownership \
         (lifecycle.takeOwnership) and, for most kinds, the annotation {ALLOW_REPLACE_ANNOTATION}: \"true\""
    )]
    NotOwned,
    #[error(
        "replacing the object would lose its data: give it a new name, or else the annotation \
         {ALLOW_REPLACE_ANNOTATION}: \"true\" and its work the deleteOption Foreground"
    )]
    HoldsData,
}

/// The last error of applying a manifest, and the backoff for retrying it.
pub(super) struct ApplyFailure {
    error: ApplyError,
    failures: u32,
    since: Instant,
    /// `None` if only another manifest can help.
    retry: Option<Instant>,
}

impl ApplyFailure {
    pub(super) fn new(error: ApplyError, earlier: Option<&Self>, now: Instant) -> Self {
        let (failures, since) =
            earlier.map_or((1, now), |earlier| (earlier.failures.saturating_add(1), earlier.since));
        let retry = match error {
            ApplyError::Cluster(_)
            | ApplyError::Immutable(..)
            | ApplyError::Conflict(_)
            | ApplyError::Generated(_)
            | ApplyError::Dropped(_)
            | ApplyError::WebhookStarting(_) => Some(now + RETRY.after(failures)),
            ApplyError::Waiting(_) => Some(now),
            ApplyError::Denied(_) => Some(now + RETRY_DENIED),
            ApplyError::InvalidManifest(_) => None,
        };
        Self { error, failures, since, retry }
    }

    pub(super) fn is_conflict(&self) -> bool {
        matches!(self.error, ApplyError::Conflict(_) | ApplyError::Generated(_))
    }

    pub(super) fn is_due(&self, now: Instant) -> bool {
        self.retry.is_some_and(|retry| retry <= now)
    }

    /// When to retry, or to start reporting a transient error.
    pub(super) fn requeue_at(&self, now: Instant) -> Option<Instant> {
        let retry = self.retry.filter(|_| !matches!(self.error, ApplyError::Waiting(_)));
        retry.into_iter().chain(self.transient_until(now)).min()
    }

    /// What to report. `None` while the error may still be transient. A manifest that was applied stays so through an
    /// outage, or while its repairs keep conflicting with another writer.
    pub(super) fn applied(&self, was_applied: bool, now: Instant) -> Option<ApplyState> {
        Some(match &self.error {
            ApplyError::Cluster(error) if error.is_transient() && was_applied => ApplyState::Yes,
            ApplyError::Cluster(_) if self.transient_until(now).is_some() => return None,
            ApplyError::WebhookStarting(_) if was_applied => ApplyState::Yes,
            ApplyError::WebhookStarting(_) if now < self.since + WEBHOOK_STARTUP => {
                ApplyState::Waiting(self.error.to_string())
            }
            ApplyError::WebhookStarting(error) => ApplyState::Failed(error.to_string()),
            ApplyError::Waiting(cause) => ApplyState::Waiting(cause.clone()),
            ApplyError::InvalidManifest(InvalidManifest::IgnoreFields(cause)) => {
                ApplyState::BadIgnoreFields(cause.clone())
            }
            error => ApplyState::Failed(error.to_string()),
        })
    }

    fn transient_until(&self, now: Instant) -> Option<Instant> {
        let is_transient = matches!(&self.error, ApplyError::Cluster(error) if error.is_transient());
        Some(self.since + TRANSIENT_ERROR_TIMEOUT).filter(|end| is_transient && now < *end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lasting_error_is_a_failure() {
        let now = Instant::now();
        let failed = Some(ApplyState::Failed("no".to_owned()));
        let down = Error::Unavailable("no".to_owned());
        let refused = Error::Refused { code: 422, message: "no".to_owned(), immutable: None };
        for (error, was_applied, after, expected) in [
            (&down, false, Duration::ZERO, &None),
            (&down, false, TRANSIENT_ERROR_TIMEOUT, &failed),
            (&down, true, TRANSIENT_ERROR_TIMEOUT, &Some(ApplyState::Yes)),
            (&Error::Conflict, true, TRANSIENT_ERROR_TIMEOUT, &Some(ApplyState::Yes)),
            (&refused, true, Duration::ZERO, &failed),
        ] {
            let first = ApplyFailure::new(error.clone().into(), None, now);
            let again = ApplyFailure::new(error.clone().into(), Some(&first), now + after);
            assert_eq!(again.applied(was_applied, now + after), *expected, "{error:?} after {after:?}");
        }
    }

    #[test]
    fn a_refusal_such_as_a_conflict_is_tried_again_within_half_a_minute() {
        let now = Instant::now();
        let mut failure = None;
        let conflict = Error::Refused { code: 409, message: String::new(), immutable: None };
        let waits = [(); 20].map(|()| {
            let next = ApplyFailure::new(conflict.clone().into(), failure.as_ref(), now);
            failure.insert(next).requeue_at(now).unwrap() - now
        });
        assert!(waits[0] <= Duration::from_millis(100), "{waits:?}");
        assert!((15..=30).contains(&waits[19].as_secs()), "{waits:?}");
    }

    #[test]
    fn a_denial_is_retried_after_a_minute_and_a_bad_manifest_never() {
        let now = Instant::now();
        let next_retry = |error| ApplyFailure::new(error, None, now).requeue_at(now);
        assert_eq!(next_retry(ApplyError::Denied(String::new())), Some(now + Duration::from_secs(60)));
        assert_eq!(next_retry(InvalidManifest::Manifest(String::new()).into()), None);
    }
}
