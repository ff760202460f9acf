//! What a phase costs: requests by the API server's own count, processor time, memory and stored bytes.

use std::collections::BTreeMap;
use std::fs::read_to_string;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokio::time::sleep;
use windrose_sandbox::{Sandbox, Usage};
use windrose_simulator::{EventCounter, EventCounts};

/// A phase's costs are counted until nothing but Leases has been written for this long.
const QUIET: Duration = Duration::from_secs(3);
/// Open files that a process needs beside one for each agent.
const SPARE_FILES: usize = 300;
const MIB: f64 = 1024.0 * 1024.0;

pub(crate) struct Meter<'a> {
    pub sandbox: &'a Sandbox,
    pub tally: Arc<EventCounter>,
}

/// The cost of one phase of the benchmark.
pub(crate) struct PhaseCost {
    pub took: Duration,
    /// Requests to change something, refused ones and the replicas' own Leases included.
    pub writes: u64,
    /// TokenReviews and SubjectAccessReviews, which are not stored.
    pub reviews: u64,
    pub agents: EventCounts,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum RequestKind {
    Write,
    Review,
    Read,
}

/// Request counts, by kind of request and resource.
type Requests = BTreeMap<(RequestKind, String), u64>;

impl Meter<'_> {
    /// Times `work`, and prints what it and its aftermath have cost.
    pub(crate) async fn phase(
        &self,
        name: &str,
        work: impl Future<Output = Result<()>>,
    ) -> Result<PhaseCost> {
        let before = self.when_quiet().await?;
        let spent: BTreeMap<_, _> = self
            .processes()
            .into_iter()
            .map(|(_, pid)| Ok((pid, Usage::of(pid)?.cpu)))
            .collect::<Result<_>>()?;
        self.tally.take();
        let began = Instant::now();
        work.await.context(name.to_owned())?;
        let took = began.elapsed();
        let mut requests = self.when_quiet().await?;
        println!("\n-- {name}: {took:.2?}, with costs over {:.1?} --", began.elapsed());

        println!("{:<24}{:>8}{:>10}{:>10}", "process", "CPU s", "MiB", "peak MiB");
        for (name, pid) in self.processes() {
            let Usage { cpu, resident, peak, .. } = Usage::of(pid)?;
            let seconds = (cpu - spent.get(&pid).copied().unwrap_or_default()).as_secs_f64();
            println!("{name:<24}{seconds:>8.2}{:>10.0}{:>10.0}", resident as f64 / MIB, peak as f64 / MIB);
        }
        requests.iter_mut().for_each(|(key, count)| *count -= before.get(key).unwrap_or(&0));
        let [writes, reviews, _] =
            [(RequestKind::Write, "writes"), (RequestKind::Review, "reviews"), (RequestKind::Read, "reads")]
                .map(|(kind, title)| {
                    let its = requests.iter().filter(|((its, _), count)| *its == kind && **count > 0);
                    let total: u64 = its.clone().map(|(_, count)| count).sum();
                    let split: Vec<_> =
                        its.map(|((_, resource), count)| format!("{resource} {count}")).collect();
                    println!("{title}: {total} ({})", split.join(", "));
                    total
                });
        println!("stored: {}", self.stored().await?);
        let agents = self.tally.counts();
        println!("agents: {agents:?}");
        Ok(PhaseCost { took, writes, reviews, agents })
    }

    fn processes(&self) -> Vec<(&str, u32)> {
        let sandbox = self.sandbox;
        let hub = self.sandbox.hub();
        let others =
            [hub.api_server(), sandbox.jaeger().process()].into_iter().chain(hub.controller_manager());
        let running = sandbox.processes().chain(others).filter(|process| process.exit_status().is_none());
        let etcd = sandbox.process_group().etcd_pid().map(|pid| ("etcd", pid));
        running
            .map(|process| (process.name(), process.pid()))
            .chain(etcd)
            .chain([("simulator", std::process::id())])
            .collect()
    }

    async fn when_quiet(&self) -> Result<Requests> {
        let changes = |requests: &Requests| -> u64 {
            let changes = requests
                .iter()
                .filter(|((kind, resource), _)| *kind == RequestKind::Write && resource != "leases");
            changes.map(|(_, count)| count).sum()
        };
        let mut earlier = self.requests().await?;
        loop {
            sleep(QUIET).await;
            let later = self.requests().await?;
            if changes(&later) == changes(&earlier) {
                return Ok(later);
            }
            earlier = later;
        }
    }

    async fn requests(&self) -> Result<Requests> {
        let request = http::Request::get("/metrics").body(Vec::new())?;
        let metrics = self.sandbox.hub().client()?.request_text(request).await?;
        let mut requests = Requests::new();
        for line in metrics.lines().filter_map(|line| line.strip_prefix("apiserver_request_total{")) {
            let (labels, count) = line.rsplit_once("} ").context("a sample has no value")?;
            let label = |name: &str| {
                let value = labels.split(',').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
                value.unwrap_or_default().trim_matches('"')
            };
            let kind = match (label("verb"), label("resource")) {
                (_, "") => continue,
                ("GET" | "LIST" | "WATCH", _) => RequestKind::Read,
                (_, resource) if resource.ends_with("reviews") => RequestKind::Review,
                _ => RequestKind::Write,
            };
            let resource = format!("{}/{}", label("resource"), label("subresource"));
            #[expect(clippy::cast_possible_truncation, reason = "a counter holds a whole number")]
            let count = count.parse::<f64>()? as u64;
            *requests.entry((kind, resource.trim_end_matches('/').to_owned())).or_default() += count;
        }
        Ok(requests)
    }

    /// The live objects in etcd, by resource, leaving out the small ones.
    async fn stored(&self) -> Result<String> {
        let mut sizes = BTreeMap::<String, (usize, usize)>::new();
        for (key, bytes) in self.sandbox.process_group().etcd_client().await?.object_sizes().await? {
            let resource = key.split('/').skip(3).find(|part| !part.contains('.')).unwrap_or_default();
            let (objects, total) = sizes.entry(resource.to_owned()).or_default();
            (*objects, *total) = (*objects + 1, *total + bytes);
        }
        let large = sizes.iter().filter(|(_, (_, bytes))| *bytes >= 10 << 10);
        let large: Vec<_> =
            large.map(|(name, (objects, bytes))| format!("{objects} {name} {} KiB", bytes >> 10)).collect();
        Ok(format!(
            "{} KiB ({})",
            sizes.values().map(|(_, bytes)| bytes).sum::<usize>() >> 10,
            large.join(", ")
        ))
    }
}

/// The broker inherits this process's limit.
pub(crate) fn check_open_files(agents: usize) -> Result<()> {
    let limits = read_to_string("/proc/self/limits")?;
    let row = limits.lines().find_map(|line| line.strip_prefix("Max open files"));
    let limit = row.and_then(|columns| columns.split_whitespace().next()?.parse().ok()).unwrap_or(u64::MAX);
    let needed = agents + SPARE_FILES;
    ensure!(limit >= needed as u64, "a process may open {limit} files here; run `ulimit -n {needed}`");
    Ok(())
}
