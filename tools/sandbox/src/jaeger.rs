//! Jaeger, keeping traces in memory.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::background::{BackgroundTask, run_blocking};
use crate::process::Probe;
use crate::tools::JAEGER_2_PROGRAM;
use crate::{Process, ProcessGroup, ProcessSpec, Tool, http};

mod model;
mod relay;
mod translate;

const OTLP_FLAG: &str = "--collector.otlp.grpc.host-port";
/// Bounds the memory of a sandbox that runs for days.
const MAX_TRACES: u32 = 50_000;

/// A Jaeger that takes OTLP over gRPC. Dropping it ends it.
pub struct Jaeger {
    query: SocketAddr,
    otlp: SocketAddr,
    _relay: Option<BackgroundTask>,
    process: Process,
}

impl Jaeger {
    pub async fn start(group: &ProcessGroup) -> Result<Self> {
        let program = Tool::Jaeger.find().await?;
        if program.ends_with(JAEGER_2_PROGRAM) {
            Self::start_v2(group, program).await
        } else {
            Self::start_v1(group, program).await
        }
    }

    /// Jaeger 2 opens only the listeners that its configuration names.
    async fn start_v2(group: &ProcessGroup, program: PathBuf) -> Result<Self> {
        let admin = group.reserve_address()?;
        let query = group.reserve_address()?;
        let query_grpc = group.reserve_address()?;
        let otlp = group.reserve_address()?;
        let config = json!({
            "receivers": {"otlp": {"protocols": {"grpc": {"endpoint": otlp}}}},
            "exporters": {"jaeger_storage_exporter": {"trace_storage": "memory"}},
            "extensions": {
                "jaeger_storage": {"backends": {"memory": {"memory": {"max_traces": MAX_TRACES}}}},
                "jaeger_query": {
                    "storage": {"traces": "memory"},
                    "http": {"endpoint": query},
                    "grpc": {"endpoint": query_grpc},
                },
                "healthcheckv2": {"use_v2": true, "http": {"endpoint": admin}},
            },
            "service": {
                "extensions": ["jaeger_storage", "jaeger_query", "healthcheckv2"],
                "pipelines": {"traces": {"receivers": ["otlp"], "exporters": ["jaeger_storage_exporter"]}},
                // Otherwise it serves its metrics on a fixed port.
                "telemetry": {"metrics": {"level": "none"}},
            },
        });
        let process = group
            .program("jaeger", program)
            .flag("--config", format!("yaml:{config}"))
            .env("OTEL_TRACES_SAMPLER", "always_off")
            .ready_when(Probe::Http(admin, "/status"))
            .start()
            .await?;
        Ok(Self { query, otlp, _relay: None, process })
    }

    /// Starts Jaeger 1, behind a relay if it is too old to take OTLP itself.
    async fn start_v1(group: &ProcessGroup, program: PathBuf) -> Result<Self> {
        let mut command = group.command(&program)?;
        let help = run_blocking(move || command.arg("--help").output().context("cannot run Jaeger")).await?;
        let help = String::from_utf8_lossy(&help.stdout);

        let admin = group.reserve_address()?;
        let query = group.reserve_address()?;
        let collector = group.reserve_address()?;
        let otlp = group.reserve_address()?;
        let mut spec = group
            .program("jaeger", program)
            .flag("--memory.max-traces", MAX_TRACES.to_string())
            // Otherwise it traces its own queries, and sends those spans to a port that is not ours.
            .env("JAEGER_DISABLED", "true")
            .env("OTEL_TRACES_SAMPLER", "always_off");
        for flag in listener_flags(&help) {
            let address = match flag {
                "--admin.http.host-port" => admin,
                "--query.http-server.host-port" => query,
                "--collector.grpc-server.host-port" => collector,
                OTLP_FLAG => otlp,
                // Listeners that are of no use here but cannot be turned off.
                udp if udp.starts_with("--processor.") => SocketAddr::new(admin.ip(), 0),
                _ => group.reserve_address()?,
            };
            spec = spec.flag(flag, address.to_string());
        }
        let relay = if help.contains(OTLP_FLAG) {
            spec = spec.args(["--collector.otlp.enabled=true"]);
            None
        } else {
            Some(relay::start(otlp, collector)?)
        };
        let process = spec.ready_when(Probe::Http(admin, "/")).start().await?;
        Ok(Self { query, otlp, _relay: relay, process })
    }

    /// The address of the web page and the query API, without a trailing slash.
    pub fn url(&self) -> String {
        format!("http://{}", self.query)
    }

    /// The value for `OTEL_EXPORTER_OTLP_ENDPOINT`.
    pub fn otlp_endpoint(&self) -> String {
        format!("http://{}", self.otlp)
    }

    /// Makes a process send its spans here, promptly.
    pub fn collect_from(&self, spec: ProcessSpec) -> ProcessSpec {
        spec.env("OTEL_EXPORTER_OTLP_ENDPOINT", self.otlp_endpoint()).env("OTEL_BSP_SCHEDULE_DELAY", "200")
    }

    /// The `data` that the query API answers for a path such as `/api/services`.
    pub async fn query(&self, path: &str) -> Result<Value> {
        let mut answer: Value = serde_json::from_str(&http::get(self.query, path).await?)?;
        answer.get_mut("data").map(Value::take).context("Jaeger's answer has no data")
    }

    /// A trace, with its `spans` and `processes`. It is an error until the first span has arrived.
    pub async fn trace(&self, id: &str) -> Result<Value> {
        let mut traces = self.query(&format!("/api/traces/{id}")).await?;
        traces.get_mut(0).map(Value::take).with_context(|| format!("Jaeger has no trace {id}"))
    }

    pub fn process(&self) -> &Process {
        &self.process
    }
}

/// The flags for the listeners that this Jaeger opens, each on every interface unless told otherwise.
///
/// They differ between releases, and an unknown flag is fatal, so they are read from its help.
fn listener_flags(help: &str) -> impl Iterator<Item = &str> {
    help.lines().filter_map(|line| {
        let flag = line.split_whitespace().next().filter(|word| word.starts_with("--"))?;
        // Some releases show no default for the OTLP listeners, and open them all the same.
        let listens = line.contains("(default \":") || flag.starts_with("--collector.otlp.");
        (listens && flag.ends_with("host-port")).then_some(flag)
    })
}

#[cfg(test)]
mod tests;
