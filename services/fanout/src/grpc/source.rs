//! A replica set's source, as the API shows it.

use windrose_api::work::{SOURCE_ANNOTATION, Source, SourcePhase, SourceStatus, is_commit};
use windrose_grpc_server::StoredResource;
use windrose_proto::v1;

/// `None` if it has no source.
pub(super) fn to_message(
    stored: &StoredResource,
    status: Option<&SourceStatus>,
) -> Option<v1::RolloutSource> {
    let git = stored.field::<Option<Source>>("/spec/source")?.git;
    let [r#ref, version, path, secret_name] =
        [git.r#ref, git.version, git.path, git.secret_name].map(Option::unwrap_or_default);
    let generation = stored.object_meta.generation.unwrap_or_default();
    let annotations = stored.object_meta.annotations.as_ref();
    let phase =
        match status.filter(|status| status.observed_generation == generation).map(|status| status.phase) {
            None => v1::SourcePhase::Unspecified,
            Some(SourcePhase::Ready) => v1::SourcePhase::Ready,
            Some(SourcePhase::Undone) => v1::SourcePhase::Undone,
            Some(SourcePhase::Failed) => v1::SourcePhase::Failed,
            Some(SourcePhase::NeedsConfirmation) => v1::SourcePhase::NeedsConfirmation,
        };
    let status = status.cloned().unwrap_or_default();
    Some(v1::RolloutSource {
        git: Some(v1::GitSource { url: git.url, r#ref, version, path, secret_name }),
        version: annotations
            .and_then(|all| all.get(SOURCE_ANNOTATION))
            .filter(|version| names_commit(version))
            .cloned()
            .unwrap_or_default(),
        phase: phase.into(),
        commit: status.commit.unwrap_or_default(),
        message: status.message,
        observed_refresh: status.observed_refresh.unwrap_or_default(),
    })
}

/// A revision from before the replica set had a source has some other text.
fn names_commit(version: &str) -> bool {
    version.rsplit('@').next().is_some_and(is_commit)
}
