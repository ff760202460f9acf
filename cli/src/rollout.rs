//! `windrose rollout`.

mod preview;
mod wait;

use std::time::Duration;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use windrose_proto::v1::{
    AbortRolloutRequest, ApproveRolloutRequest, GetRolloutRequest, ListRolloutRevisionsRequest,
    PauseRolloutRequest, ResumeRolloutRequest, RevisionState, RolloutRevision, UndoRolloutRequest,
};

pub(crate) use self::preview::{Diff, Render};
pub(crate) use self::wait::wait;
use crate::client::{Client, Connection, refusal};
use crate::output;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Wait until a rollout is complete. The exit status is 0 only then
    Status {
        /// Give up after this long, such as 90s or 5m. 0 waits for ever
        #[arg(long, value_name = "DURATION", default_value = "0", value_parser = humantime::parse_duration)]
        timeout: Duration,
        #[command(flatten)]
        target: Target,
    },
    /// List the revisions that a rollout can go back to
    History(Target),
    /// Put an earlier revision back into the spec, and roll it out at the strategy's pace
    Undo {
        /// Its number in the history. Without it: the latest other one that was rolled out to the end
        #[arg(long, value_name = "NUMBER", value_parser = clap::value_parser!(i64).range(1..))]
        to_revision: Option<i64>,
        #[command(flatten)]
        target: Target,
    },
    /// Start no further cluster, and remove no work
    Pause(Target),
    /// End a pause or, if there is none, try an aborted or failed revision again
    Resume(Target),
    /// Return every cluster to the last good revision at once, and leave the template as it is
    Abort(Target),
    /// Open a gate, or allow a held removal, for one revision
    Approve {
        /// Without it: the one gate that awaits approval
        #[arg(long)]
        gate: Option<String>,
        /// The revision that you have reviewed, as `diff` and `history` show it. Without it: the one at the gate
        #[arg(long, value_name = "HASH")]
        revision: Option<String>,
        #[command(flatten)]
        target: Target,
    },
}

#[derive(Debug, clap::Args)]
pub(crate) struct Target {
    /// The rollout
    name: String,
    /// The rollout's namespace
    #[arg(short, long, value_name = "NS", default_value = "default")]
    namespace: String,
    #[command(flatten)]
    connection: Connection,
}

impl Command {
    pub(crate) async fn run(self) -> Result<()> {
        let Target { name, namespace, connection } = self.target();
        let (client, rollout) = (connection.connect().await?, format!("rollout {namespace}/{name}"));
        let (mut rollouts, validate_only) = (client.rollouts(), false);
        let (namespace, name) = (namespace.clone(), name.clone());
        let done = match self {
            Self::Status { timeout, .. } => return wait(&client, &namespace, &name, timeout).await.map(drop),
            Self::History(_) => return history(&client, &namespace, &name).await,
            Self::Undo { to_revision, .. } => {
                let request = UndoRolloutRequest {
                    namespace,
                    name,
                    to_number: to_revision.unwrap_or(0),
                    validate_only,
                };
                let answer = rollouts.undo_rollout(request).await.map_err(refusal)?.into_inner();
                format!(
                    "goes back to revision {}, trace {}",
                    answer.revision.unwrap_or_default().number,
                    answer.trace_id
                )
            }
            Self::Pause(_) => {
                rollouts
                    .pause_rollout(PauseRolloutRequest { namespace, name, validate_only })
                    .await
                    .map_err(refusal)?;
                "is paused".to_owned()
            }
            Self::Resume(_) => {
                let request = ResumeRolloutRequest { namespace, name, validate_only };
                let answer = rollouts.resume_rollout(request).await.map_err(refusal)?.into_inner();
                format!(
                    "{}, trace {}",
                    if answer.retried { "is tried again" } else { "is not paused now" },
                    answer.trace_id
                )
            }
            Self::Abort(_) => {
                let request = AbortRolloutRequest { namespace, name, validate_only };
                let answer = rollouts.abort_rollout(request).await.map_err(refusal)?.into_inner();
                format!("is aborted and goes back to {}, trace {}", answer.current_revision, answer.trace_id)
            }
            Self::Approve { gate, revision, .. } => {
                let revision = match revision {
                    Some(revision) => revision,
                    None => {
                        let request = GetRolloutRequest { namespace: namespace.clone(), name: name.clone() };
                        let answer = rollouts.get_rollout(request).await.map_err(refusal)?.into_inner();
                        let saved = answer.rollout.unwrap_or_default();
                        ensure!(
                            gate.as_ref().is_none_or(|gate| saved.awaited_approvals.contains(gate)),
                            "that gate does not await approval now; to approve ahead of it, give --revision"
                        );
                        saved.update_revision
                    }
                };
                let gate = gate.unwrap_or_default();
                let request = ApproveRolloutRequest {
                    namespace,
                    name,
                    revision: revision.clone(),
                    gate,
                    validate_only,
                };
                let answer = rollouts.approve_rollout(request).await.map_err(refusal)?.into_inner();
                format!("has gate {} approved by {} for revision {revision}", answer.gate, answer.approved_by)
            }
        };
        output::line(format!("{rollout} {done}"))
    }

    fn target(&self) -> &Target {
        match self {
            Self::Status { target, .. } | Self::Undo { target, .. } | Self::Approve { target, .. } => target,
            Self::History(target) | Self::Pause(target) | Self::Resume(target) | Self::Abort(target) => {
                target
            }
        }
    }
}

pub(crate) async fn history(client: &Client, namespace: &str, name: &str) -> Result<()> {
    let request = ListRolloutRevisionsRequest { namespace: namespace.to_owned(), name: name.to_owned() };
    let answer = client.rollouts().list_rollout_revisions(request).await.map_err(refusal)?.into_inner();
    let row = |it: RolloutRevision| {
        let state = match it.state() {
            RevisionState::RollingOut => "rolling out",
            RevisionState::Aborted => "aborted",
            RevisionState::Current => "current",
            RevisionState::Superseded => "superseded",
            RevisionState::Unfinished | RevisionState::Unspecified => "unfinished",
        };
        let time = it.create_time.and_then(|time| Timestamp::from_second(time.seconds).ok());
        let time = time.map(|time| time.to_string()).unwrap_or_default();
        vec![it.number.to_string(), state.to_owned(), time, it.revision, it.trace_id]
    };
    output::table(&["NUMBER", "STATE", "BEGAN", "REVISION", "TRACE"], answer.revisions.into_iter().map(row))
}
