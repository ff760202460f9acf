//! A replica set's source, as the API shows it.

use windrose_api::work::{SOURCE_ANNOTATION, Source, SourcePhase, SourceStatus, digits_of};
use windrose_grpc_server::StoredResource;
use windrose_proto::v1;

/// `None` if it has no source.
pub(super) fn to_message(
    stored: &StoredResource,
    status: Option<&SourceStatus>,
) -> Option<v1::RolloutSource> {
    let source = stored.field::<Option<Source>>("/spec/source")?;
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
        url: source.url().unwrap_or_default().to_owned(),
        version: annotations
            .and_then(|all| all.get(SOURCE_ANNOTATION))
            .filter(|version| is_of_source(version))
            .cloned()
            .unwrap_or_default(),
        phase: phase.into(),
        latest: status.latest.unwrap_or_default(),
        message: status.message,
        confirmation: status.confirmation.unwrap_or_default(),
        observed_refresh: status.observed_refresh.unwrap_or_default(),
    })
}

/// A revision from before the replica set had a source has some other text.
fn is_of_source(version: &str) -> bool {
    let digits = digits_of(version);
    digits.len() >= 32 && digits.bytes().all(|byte| byte.is_ascii_hexdigit())
}
