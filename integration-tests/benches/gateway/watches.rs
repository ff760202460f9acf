//! The memory that open watches take while what they watch keeps changing, and some are never read.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use kube::api::{ApiResource, DynamicObject, ListParams, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;
use tokio::time::MissedTickBehavior;
use tonic::Streaming;
use tonic::transport::Endpoint;
use windrose_api::work::ManifestWork;
use windrose_proto::v1::status_service_client::StatusServiceClient;
use windrose_proto::v1::{WatchClusterStatusRequest, WatchClusterStatusResponse};
use windrose_sandbox::{Process, Usage};

use crate::setup::{GatewaySetup, cluster};

/// The time between two changes in the fleet. Each watch sees one in ten.
const CHANGE_INTERVAL: Duration = Duration::from_millis(50);
/// Small, so that what a stalled reader leaves piles up in the servers and not here.
const STALLED_WINDOW: u32 = 4 << 10;

type Watch = Streaming<WatchClusterStatusResponse>;

pub(crate) async fn measure(setup: &GatewaySetup, count: u32, time: Duration) -> Result<()> {
    let messages = Cell::new(0_u64);
    let report = |when: &str| {
        let gateway = resident_mib(&setup.gateway)?;
        let status = resident_mib(&setup.status)?;
        println!("{when:>6}: gateway {gateway} MiB, status {status} MiB, {} messages read", messages.take());
        anyhow::Ok(())
    };
    println!("{count} watches, of which {} are never read", count / 4);
    report("before")?;
    let stalling = setup.through_gateway.clone().initial_stream_window_size(STALLED_WINDOW);
    let mut unread = open(setup, stalling.initial_connection_window_size(1 << 30), count / 4).await?;
    let read = open(setup, setup.through_gateway.clone(), count - count / 4).await?;
    let reading = try_join_all(read.into_iter().map(async |mut watch| {
        while watch.message().await?.is_some() {
            messages.set(messages.get() + 1);
        }
        anyhow::Ok(())
    }));
    let sampling = async {
        let began = Instant::now();
        for _ in 0..10 {
            tokio::time::sleep(time / 10).await;
            report(&format!("{:.0?}", began.elapsed()))?;
        }
        anyhow::Ok(())
    };
    tokio::select! {
        sampled = sampling => sampled?,
        ended = reading => bail!("the watches ended: {:?}", ended.err()),
        Err(error) = keep_changing(setup) => return Err(error),
    }
    let mut backlog = 0;
    let watch = unread.first_mut().context("no watch was left unread")?;
    let end = loop {
        match tokio::time::timeout(Duration::from_secs(2), watch.message()).await {
            Ok(Ok(Some(_))) => backlog += 1,
            Ok(Err(status)) => break status.message().to_owned(),
            _ => break "it is still open".to_owned(),
        }
    };
    println!("an unread watch held {backlog} messages, and then: {end}");
    Ok(())
}

async fn open(setup: &GatewaySetup, endpoint: Endpoint, count: u32) -> Result<Vec<Watch>> {
    let client = StatusServiceClient::connect(endpoint).await?;
    let watches = stream::iter(0..count).map(async |number| {
        let request = WatchClusterStatusRequest { cluster: cluster(number), ..Default::default() };
        Ok(client.clone().watch_cluster_status(setup.request(request)).await?.into_inner())
    });
    watches.buffer_unordered(64).try_collect().await
}

/// Fails the works in turn, each time with a new message.
async fn keep_changing(setup: &GatewaySetup) -> Result<()> {
    let client = setup.hub.client()?;
    let kind = ApiResource::erase::<ManifestWork>(&());
    let mut works =
        Api::<DynamicObject>::all_with(client.clone(), &kind).list(&ListParams::default()).await?.items;
    fastrand::shuffle(&mut works);
    let mut ticks = tokio::time::interval(CHANGE_INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    for (number, work) in works.iter().cycle().enumerate() {
        ticks.tick().await;
        let failed = json!({"type": "Applied", "status": "False", "reason": "Benchmark",
                            "message": format!("{number:-<250}"), "observedGeneration": work.metadata.generation,
                            "lastTransitionTime": jiff::Timestamp::UNIX_EPOCH});
        let api = Api::<DynamicObject>::namespaced_with(
            client.clone(),
            &work.namespace().unwrap_or_default(),
            &kind,
        );
        let patch = Patch::Merge(json!({"status": {"conditions": [failed]}}));
        api.patch_status(&work.name_any(), &PatchParams::default(), &patch).await?;
    }
    bail!("there are no works")
}

fn resident_mib(process: &Process) -> Result<u64> {
    Ok(Usage::of(process.pid())?.resident >> 20)
}
