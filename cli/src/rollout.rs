//! `windrose rollout`.

mod preview;
mod wait;

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use jiff::Timestamp;
use tonic::Code;
use windrose_proto::v1::{
    AbortRolloutRequest, ApproveRolloutRequest, ConfirmRemovalRequest, DiffRolloutRevisionsRequest,
    ListRolloutRevisionsRequest, PauseRolloutRequest, ResumeRolloutRequest, RevisionState, Rollout,
    RolloutRevision, UndoRolloutRequest, View,
};

pub(crate) use self::preview::{Diff, Render, selection_of};
pub(crate) use self::wait::{describe_work, has_current_secrets, wait};
use crate::client::{GatewayClient, rpc_error};
use crate::diff_output::{DiffOptions, DiffReport};
use crate::get::Listed;
use crate::kind::Kind;
use crate::scope::ScopeOptions;
use crate::{app, output, removal};

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Wait until a rollout is complete. The exit status is 0 only then
    Status {
        /// Give up after this long, such as 90s or 5m. 0 waits for ever
        #[arg(long, value_name = "DURATION", default_value = "0", value_parser = humantime::parse_duration)]
        timeout: Duration,
        #[command(flatten)]
        target: RolloutArgs,
    },
    /// List the revisions that a rollout can go back to
    History(RolloutArgs),
    /// Compare two revisions in a rollout's history
    Diff {
        /// The earlier one's number. Without it: the one before the later
        #[arg(long, value_name = "NUMBER", value_parser = clap::value_parser!(i64).range(1..))]
        from: Option<i64>,
        /// The later one's number. Without it: the latest
        #[arg(long, value_name = "NUMBER", value_parser = clap::value_parser!(i64).range(1..))]
        to: Option<i64>,
        #[command(flatten)]
        printing: DiffOptions,
        #[command(flatten)]
        target: RolloutArgs,
    },
    /// Put an earlier revision back into the spec, and roll it out by the rollout's strategy
    Undo {
        /// Its number in the history. Without it: the latest other one that was rolled out to the end
        #[arg(long, value_name = "NUMBER", value_parser = clap::value_parser!(i64).range(1..))]
        to_revision: Option<i64>,
        #[command(flatten)]
        change: RolloutChangeArgs,
    },
    /// Start no further cluster, and remove no work
    Pause(RolloutChangeArgs),
    /// End a pause or, if there is none, try an aborted or failed revision again
    Resume(RolloutChangeArgs),
    /// Return every cluster to the last good revision at once, and leave the template as it is
    Abort(RolloutChangeArgs),
    /// Let a removal that the hub has blocked go ahead, and say what it takes
    Confirm(RolloutChangeArgs),
    /// Approve a rollout gate, or a removal beyond maxRemovals, for one revision
    Approve {
        /// Without it: the one gate that awaits approval
        #[arg(long)]
        gate: Option<String>,
        /// The revision that you have reviewed, as `diff` and `history` show it. Without it: the one at the gate
        #[arg(long, value_name = "HASH")]
        revision: Option<String>,
        #[command(flatten)]
        change: RolloutChangeArgs,
    },
}

/// The arguments that name one rollout or app.
#[derive(Debug, clap::Args)]
pub(crate) struct RolloutArgs {
    /// The rollout, or an app. KIND/NAME works too
    #[arg(value_parser = bare_name)]
    name: String,
    #[command(flatten)]
    scope: ScopeOptions,
}

/// The arguments of a command that changes a rollout.
#[derive(Debug, clap::Args)]
pub(crate) struct RolloutChangeArgs {
    /// Say what would be done, and write nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    target: RolloutArgs,
}

impl Command {
    pub(crate) async fn run(self) -> Result<()> {
        let (RolloutArgs { name, scope }, validate_only) = self.target();
        let namespace = scope.namespace(Kind::Rollout)?;
        let name = name.clone();
        let client = scope.connect().await?;
        let rollout = format!("rollout {namespace}/{name}");
        let mut rollouts = client.rollouts();
        let trace = |id: &str| if validate_only { String::new() } else { format!(", trace {id}") };
        let done = match self {
            Self::Status { timeout, .. } => return wait(&client, &namespace, &name, timeout).await.map(drop),
            Self::History(_) => return history(&client, &namespace, &name).await,
            Self::Diff { from, to, printing, .. } => {
                let request = DiffRolloutRevisionsRequest {
                    namespace,
                    name,
                    from_number: from.unwrap_or(0),
                    to_number: to.unwrap_or(0),
                };
                let found = rollouts.diff_rollout_revisions(request).await.map_err(rpc_error)?.into_inner();
                return printing.print(&[DiffReport::of_revisions(
                    &rollout,
                    [found.from_number, found.to_number],
                    &found.objects,
                )]);
            }
            Self::Undo { to_revision, .. } => {
                let request = UndoRolloutRequest {
                    namespace,
                    name,
                    to_number: to_revision.unwrap_or(0),
                    validate_only,
                };
                let response = rollouts.undo_rollout(request).await.map_err(rpc_error)?.into_inner();
                response.pruned.iter().for_each(|pruned| removal::print_pruning(&rollout, pruned));
                format!(
                    "goes back to revision {}{}",
                    response.revision.unwrap_or_default().number,
                    trace(&response.trace_id)
                )
            }
            Self::Pause(_) => {
                rollouts
                    .pause_rollout(PauseRolloutRequest { namespace, name, validate_only })
                    .await
                    .map_err(rpc_error)?;
                "is paused".to_owned()
            }
            Self::Resume(_) => {
                let request = ResumeRolloutRequest { namespace, name, validate_only };
                let response = rollouts.resume_rollout(request).await.map_err(rpc_error)?.into_inner();
                format!(
                    "{}{}",
                    if response.retried { "is tried again" } else { "is not paused now" },
                    trace(&response.trace_id)
                )
            }
            Self::Abort(_) => {
                let request = AbortRolloutRequest { namespace, name, validate_only };
                let response = rollouts.abort_rollout(request).await.map_err(rpc_error)?.into_inner();
                response.pruned.iter().for_each(|pruned| removal::print_pruning(&rollout, pruned));
                format!(
                    "is aborted and goes back to {}{}",
                    response.current_revision,
                    trace(&response.trace_id)
                )
            }
            Self::Confirm(_) => {
                let request = ConfirmRemovalRequest { namespace, name, validate_only };
                let response = rollouts.confirm_removal(request).await.map_err(rpc_error)?.into_inner();
                removal::print_cluster_removal(
                    &rollout,
                    &removal::merge(response.removals).unwrap_or_default(),
                );
                "has its removal confirmed".to_owned()
            }
            Self::Approve { gate, revision, .. } => {
                return approve(&client, &namespace, &name, gate, revision, validate_only).await;
            }
        };
        report(&rollout, &done, validate_only)
    }

    /// The rollout that the command names, and whether the command must write nothing.
    fn target(&self) -> (&RolloutArgs, bool) {
        match self {
            Self::Status { target, .. } | Self::Diff { target, .. } | Self::History(target) => (target, true),
            Self::Undo { change, .. }
            | Self::Approve { change, .. }
            | Self::Confirm(change)
            | Self::Pause(change)
            | Self::Resume(change)
            | Self::Abort(change) => (&change.target, change.dry_run),
        }
    }
}

fn bare_name(word: &str) -> Result<String, &'static str> {
    match word.split_once('/').map(|(kind, name)| (Kind::from_str(kind, true), name)) {
        None => Ok(word.to_owned()),
        Some((Ok(Kind::Rollout | Kind::App), name)) => Ok(name.to_owned()),
        Some(_) => Err("write NAME, rollout/NAME or app/NAME, and give a namespace with -n"),
    }
}

fn report(rollout: &str, done: &str, dry_run: bool) -> Result<()> {
    output::line(format!("{rollout} {done}{}", if dry_run { " (dry run)" } else { "" }))
}

/// The parts of the app that has this name, if it has several. `None` too for a caller who may not list rollouts.
async fn parts_if_split(client: &GatewayClient, namespace: &str, name: &str) -> Result<Option<Vec<Rollout>>> {
    match app::parts(client, namespace, name, View::Basic).await {
        Err(status) if matches!(status.code(), Code::NotFound | Code::PermissionDenied) => Ok(None),
        parts => Ok(Some(parts.map_err(rpc_error)?).filter(|parts| parts.len() > 1)),
    }
}

/// A revision belongs to one rollout. Without `revision`, approves every part of the app that awaits the gate.
async fn approve(
    client: &GatewayClient,
    namespace: &str,
    name: &str,
    gate: Option<String>,
    revision: Option<String>,
    validate_only: bool,
) -> Result<()> {
    let revisions = match revision {
        Some(revision) => vec![(name.to_owned(), revision)],
        None => awaiting_approval(client, namespace, name, gate.as_ref()).await?,
    };
    for (name, revision) in revisions {
        let rollout = Kind::Rollout.describe(namespace, &name);
        let request = ApproveRolloutRequest {
            namespace: namespace.to_owned(),
            name,
            revision: revision.clone(),
            gate: gate.clone().unwrap_or_default(),
            validate_only,
        };
        let response = client.rollouts().approve_rollout(request).await.map_err(rpc_error)?.into_inner();
        let gate = response.gate;
        let approver = response.approved_by;
        report(
            &rollout,
            &format!("has gate {gate} approved by {approver} for revision {revision}"),
            validate_only,
        )?;
    }
    Ok(())
}

/// The names and revisions of the rollouts that await approval at this gate, or at any.
async fn awaiting_approval(
    client: &GatewayClient,
    namespace: &str,
    name: &str,
    gate: Option<&String>,
) -> Result<Vec<(String, String)>> {
    let mut rollouts = match parts_if_split(client, namespace, name).await? {
        Some(parts) => parts,
        None => vec![Rollout::get(client, namespace.to_owned(), name.to_owned()).await.map_err(rpc_error)?],
    };
    rollouts.retain(|rollout| {
        rollout.awaited_approvals.iter().any(|awaited| gate.is_none_or(|gate| gate == awaited))
    });
    ensure!(
        gate.is_some() || !rollouts.is_empty(),
        "no gate awaits approval in the rollout {namespace}/{name}"
    );
    ensure!(
        !rollouts.is_empty(),
        "that gate does not await approval in the rollout {namespace}/{name} now; to approve ahead of it, \
         give --revision"
    );
    Ok(rollouts
        .into_iter()
        .map(|rollout| (app::name_of(&rollout).to_owned(), rollout.update_revision))
        .collect())
}

pub(crate) async fn history(client: &GatewayClient, namespace: &str, name: &str) -> Result<()> {
    let request = ListRolloutRevisionsRequest { namespace: namespace.to_owned(), name: name.to_owned() };
    let response = client.rollouts().list_rollout_revisions(request).await.map_err(rpc_error)?.into_inner();
    let row = |revision: RolloutRevision| {
        let state = match revision.state() {
            RevisionState::RollingOut => "rolling out",
            RevisionState::Aborted => "aborted",
            RevisionState::Current => "current",
            RevisionState::Superseded => "superseded",
            RevisionState::Unfinished | RevisionState::Unspecified => "unfinished",
        };
        let time = revision.create_time.and_then(|time| Timestamp::from_second(time.seconds).ok());
        let time = time.map(|time| time.to_string()).unwrap_or_default();
        vec![
            revision.number.to_string(),
            state.to_owned(),
            time,
            revision.revision,
            revision.trace_id,
            revision.author,
            revision.source,
            revision.message,
        ]
    };
    output::table(
        &["NUMBER", "STATE", "BEGAN", "REVISION", "TRACE", "AUTHOR", "SOURCE", "MESSAGE"],
        response.revisions.into_iter().map(row),
    )
}
