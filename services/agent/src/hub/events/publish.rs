//! Publishes the agent's events, in a smaller form if the server takes none of their size.

use anyhow::Result;
use windrose_cloudevents::resync::SpecResync;
use windrose_cloudevents::work::StatusReport;
use windrose_cloudevents::{Action, DataType, EventTooLarge, Publisher};

/// With `may_split`, a list that is too long is sent in parts. Windrose's broker puts them together only when it dials
/// out.
pub(super) async fn request(
    publisher: &Publisher,
    request: &SpecResync,
    may_split: bool,
    agent: &str,
    cluster: &str,
) -> Result<()> {
    let mut outcome = publisher.publish(request.event(DataType::Works, agent, cluster)).await;
    let mut works_per_part = request.known.len();
    while may_split && works_per_part > 1 && outcome.as_ref().is_err_and(anyhow::Error::is::<EventTooLarge>) {
        works_per_part = works_per_part.div_ceil(2);
        for part in request.parts(works_per_part, agent, cluster) {
            outcome = publisher.publish(part).await;
            if outcome.is_err() {
                break;
            }
        }
    }
    outcome
}

pub(super) async fn report(
    publisher: &Publisher,
    report: &StatusReport,
    agent: &str,
    cluster: &str,
) -> Result<()> {
    let Err(error) = publisher.publish(report.event(Action::Update, agent, cluster)).await else {
        return Ok(());
    };
    let truncated = report.clone().truncated(&error.downcast()?);
    publisher.publish(truncated.event(Action::Update, agent, cluster)).await
}
