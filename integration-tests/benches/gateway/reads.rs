//! The gateway's read throughput, and the latency that it adds.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use tonic::transport::Channel;
use windrose_proto::v1::status_service_client::StatusServiceClient;
use windrose_proto::v1::{GetClusterStatusRequest, GetRolloutStatusRequest};
use windrose_sandbox::Usage;

use crate::setup::{CLUSTERS, GatewaySetup, NAMESPACE, ROLLOUTS, cluster};

const CONNECTIONS: usize = 4;
/// Calls that share a read move in step, so with few of them one core waits for the other.
const IN_FLIGHT: [usize; 2] = [256, 768];
const WARM_UP: Duration = Duration::from_secs(1);
/// The pause between the calls of the light load.
const PAUSE: Duration = Duration::from_millis(2);

type Client = StatusServiceClient<Channel>;

#[derive(Clone, Copy, Debug)]
enum Read {
    /// From memory alone.
    GetClusterStatus,
    /// From memory, once the API server has confirmed the generation.
    GetRolloutStatus,
}

impl Read {
    async fn time(self, setup: &GatewaySetup, client: &mut Client) -> Result<Duration> {
        let began = Instant::now();
        let (rows, expected) = match self {
            Self::GetClusterStatus => {
                let request =
                    GetClusterStatusRequest { cluster: cluster(fastrand::u32(..)), ..Default::default() };
                (
                    client.get_cluster_status(setup.request(request)).await?.get_ref().works.len(),
                    ROLLOUTS as usize,
                )
            }
            Self::GetRolloutStatus => {
                let namespace = NAMESPACE.to_owned();
                let name = "app0".to_owned();
                let request = GetRolloutStatusRequest { namespace, name, ..Default::default() };
                let response = client.get_rollout_status(setup.request(request)).await?;
                (response.get_ref().clusters.len(), CLUSTERS as usize)
            }
        };
        ensure!(rows == expected, "{self:?} gave {rows} rows");
        Ok(began.elapsed())
    }
}

pub(crate) async fn measure(setup: &GatewaySetup, time: Duration) -> Result<()> {
    for read in [Read::GetClusterStatus, Read::GetRolloutStatus] {
        println!("{read:?}");
        light_load(setup, read, time).await?;
        for in_flight in IN_FLIGHT {
            full_load(setup, read, in_flight, time).await?;
        }
    }
    Ok(())
}

/// One call at a time, alternately straight to the service and through the gateway.
async fn light_load(setup: &GatewaySetup, read: Read, time: Duration) -> Result<()> {
    let mut direct = (Client::connect(setup.direct.clone()).await?, Vec::new());
    let mut through = (Client::connect(setup.through_gateway.clone()).await?, Vec::new());
    let began = Instant::now();
    while began.elapsed() < time {
        for (client, times) in [&mut direct, &mut through] {
            tokio::time::sleep(PAUSE).await;
            times.push(read.time(setup, client).await?);
        }
    }
    let [direct, through] = [direct, through].map(|(_, mut times)| percentile(&mut times, 50));
    let added = through.saturating_sub(direct);
    println!(
        "  one at a time: median {direct:.2?} direct, {through:.2?} through the gateway, which adds {added:.2?}"
    );
    Ok(())
}

async fn full_load(setup: &GatewaySetup, read: Read, in_flight: usize, time: Duration) -> Result<()> {
    let clients =
        try_join_all([(); CONNECTIONS].map(|()| Client::connect(setup.through_gateway.clone()))).await?;
    let load = async |time| {
        let began = Instant::now();
        let workers = clients.iter().cycle().take(in_flight).map(async |client| {
            let mut client = client.clone();
            let mut times = Vec::new();
            while began.elapsed() < time {
                times.push(read.time(setup, &mut client).await?);
            }
            anyhow::Ok(times)
        });
        anyhow::Ok((try_join_all(workers).await?.concat(), began.elapsed()))
    };
    load(WARM_UP).await?;
    let processes = [
        ("gateway", setup.gateway.pid()),
        ("status", setup.status.pid()),
        ("API server", setup.hub.api_server().pid()),
        ("load", std::process::id()),
    ];
    let before = processes.map(|(_, pid)| Usage::of(pid));
    let (mut times, elapsed) = load(time).await?;
    let count = times.len() as f64;
    let [median, tail] = [50, 99].map(|percent| percentile(&mut times, percent));
    let rate = count / elapsed.as_secs_f64();
    println!("  {in_flight} at a time: {rate:.0} a second, median {median:.1?}, 99th percentile {tail:.1?}");
    for ((name, pid), before) in processes.into_iter().zip(before) {
        println!(
            "    {name}: {:.0} µs of CPU a call",
            (Usage::of(pid)?.cpu - before?.cpu).as_secs_f64() * 1e6 / count
        );
    }
    Ok(())
}

fn percentile(times: &mut [Duration], percent: usize) -> Duration {
    times.sort_unstable();
    times.get(times.len() * percent / 100).copied().unwrap_or_default()
}
