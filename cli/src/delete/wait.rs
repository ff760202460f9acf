//! Waits until what `windrose delete` has deleted is gone.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::time::{Instant, sleep};
use tonic::Status;
use windrose_proto::v1::{self, View};

use super::DeleteTarget;
use crate::app::{self, existing};
use crate::client::{GatewayClient, is_transient, rpc_error};
use crate::get::Listed;
use crate::kind::Kind;
use crate::{output, rollout};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How often to print what the deletion is waiting for.
const REMINDER_INTERVAL: Duration = Duration::from_secs(10);

pub(super) async fn until_gone(
    client: &GatewayClient,
    targets: &[DeleteTarget],
    timeout: Duration,
) -> Result<()> {
    let began = Instant::now();
    let mut reminded = began;
    for target in targets {
        let subject = target.describe();
        loop {
            let obstacle = match existing(wait_reason(client, target).await) {
                Ok(None) => break,
                Ok(Some(obstacle)) => obstacle,
                Err(error) if is_transient(&error) => rpc_error(error).to_string(),
                Err(status) => {
                    return Err(rpc_error(status)).context(format!("{subject} cannot be followed"));
                }
            };
            ensure!(
                timeout.is_zero() || began.elapsed() < timeout,
                "{subject} is not gone after {}, and its deletion goes on: {obstacle}",
                humantime::format_duration(timeout)
            );
            if reminded.elapsed() > REMINDER_INTERVAL {
                output::line(format!("  {obstacle}"))?;
                reminded = Instant::now();
            }
            sleep(POLL_INTERVAL).await;
        }
        output::line(format!("{subject} is gone"))?;
    }
    Ok(())
}

/// What the deletion is waiting for. Fails with NOT_FOUND once the target is gone.
async fn wait_reason(
    client: &GatewayClient,
    DeleteTarget { kind, namespace, name }: &DeleteTarget,
) -> Result<String, Status> {
    match kind {
        Kind::App => {
            let parts = app::parts(client, namespace, name, View::Basic).await?;
            slowest_cluster(client, namespace, parts.last().map_or(name, app::name_of)).await
        }
        Kind::Rollout => {
            v1::Rollout::get(client, namespace.clone(), name.clone()).await?;
            slowest_cluster(client, namespace, name).await
        }
        Kind::Work => Ok(v1::Work::get(client, namespace.clone(), name.clone()).await?.detail()),
        _ => {
            kind.delete(client, namespace.clone(), name.clone(), true).await?;
            Ok("it waits for its finalizers".to_owned())
        }
    }
}

/// Describes a cluster that still has the rollout's work, preferring one that reports a cause.
async fn slowest_cluster(client: &GatewayClient, namespace: &str, name: &str) -> Result<String, Status> {
    let request = v1::GetRolloutStatusRequest {
        namespace: namespace.to_owned(),
        name: name.to_owned(),
        ..Default::default()
    };
    let response = existing(client.status().get_rollout_status(request).await)?;
    let mut clusters = response.map(|response| response.into_inner().clusters).unwrap_or_default();
    clusters.retain(|cluster| !cluster.work.is_empty());
    let slowest = clusters.iter().min_by_key(|cluster| cluster.cause.is_none());
    Ok(match slowest {
        Some(cluster) if cluster.state() == v1::WorkState::Succeeded => {
            format!("{} has not confirmed what becomes of its objects", cluster.cluster)
        }
        Some(cluster) => rollout::describe_work(cluster),
        None => "it waits for the fanout service".to_owned(),
    })
}
