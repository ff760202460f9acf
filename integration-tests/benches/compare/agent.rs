//! One cluster gets many works, is left alone, and then has some of its objects changed.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::{ConfigMap, Namespace};
use kube::ResourceExt;
use serde_json::{Value, json};
use tokio::time::sleep;
use windrose_api::crds;
use windrose_api::work::ManifestWork;
use windrose_sandbox::ProcessGroup;

use crate::cluster::{BenchCluster, Goal, for_each};
use crate::product::{Product, ProductProcesses};
use crate::table::{Measurement, Row};
use crate::workload::{HOME, application, is_available, object, work};

const CLUSTER: &str = "edge";
const SETTLE_TIME: Duration = Duration::from_secs(15);
const IDLE: Duration = Duration::from_secs(30);
const DRIFT_LIMIT: Duration = Duration::from_secs(25);
/// How many status changes the median is taken of. An agent that polls takes anything up to its period.
const SAMPLES: usize = 11;

struct HubAndCluster {
    hub: BenchCluster,
    cluster: BenchCluster,
}

pub(crate) async fn measure(product: &Product, size: usize) -> Result<Vec<Row>> {
    let process_group = ProcessGroup::new()?;
    let crds = (crds::hub(), crds::agent());
    let (hub, cluster) = tokio::try_join!(
        BenchCluster::start(&process_group, "hub", &crds.0),
        BenchCluster::start(&process_group, CLUSTER, &crds.1)
    )?;
    hub.create(object::<Namespace>(None, CLUSTER, json!({}))).await?;
    let agent = product.agent(&process_group, &hub, &cluster, CLUSTER)?;
    let pair = HubAndCluster { hub, cluster };
    let names = |prefix| (1..=size).map(|number| format!("{prefix}-{number}")).collect::<Vec<_>>();

    let mut rows = agent.during(async |agent| pair.exercise(agent, &names("shop")).await).await?;
    let floor = pair.write_with_bare_client(&names("bare")).await?;
    rows.insert(1, ("A bare client creates the same works and objects", Measurement::Time(floor)));
    Ok(rows)
}

impl HubAndCluster {
    async fn exercise(&self, agent: &ProductProcesses, names: &[String]) -> Result<Vec<Row>> {
        self.deliver(&["warm-up".to_owned()]).await?;
        self.cluster.requests_when_quiet().await?;
        let requests = self.requests().await?;
        let cpu = agent.cpu()?;
        let delivered = self.deliver(names).await?;
        let cpu = agent.cpu()? - cpu;
        let requests = self.requests().await? - requests;
        self.check_objects(names.len() + 1).await?;
        Ok(vec![
            ("All are Available", Measurement::Time(delivered)),
            ("CPU", Measurement::Time(cpu)),
            ("API requests for each work", Measurement::Quotient(requests / names.len() as f64)),
            ("Requests a minute when idle", Measurement::Count(self.idle_requests_a_minute().await?)),
            ("A status change is on the hub", Measurement::Time(self.time_status_feedback(names).await?)),
            ("Drift is repaired", self.time_drift_repair(&names[0]).await?),
            ("Peak resident memory", Measurement::Mebibytes(agent.peak()?)),
        ])
    }

    async fn requests(&self) -> Result<f64> {
        Ok(self.hub.requests().await? + self.cluster.requests().await?)
    }

    async fn deliver(&self, names: &[String]) -> Result<Duration> {
        let goal = Goal { name: "every work is Available", count: names.len(), is_met: &is_available };
        let creation = for_each(names, async |name| self.hub.create(work_with_feedback(name)).await);
        self.hub.time::<ManifestWork>(creation, goal).await
    }

    /// Checks that the objects exist, since the agent's report alone is no proof.
    async fn check_objects(&self, works: usize) -> Result<()> {
        for (api, plural, each) in [("api/v1", "configmaps", 2), ("apis/apps/v1", "deployments", 1)] {
            let found = self.cluster.rest.list(&format!("/{api}/namespaces/{HOME}/{plural}")).await?.len();
            ensure!(found == works * each, "{works} works are Available, but there are {found} {plural}");
        }
        Ok(())
    }

    async fn idle_requests_a_minute(&self) -> Result<f64> {
        sleep(SETTLE_TIME).await;
        let before = self.requests().await?;
        sleep(IDLE).await;
        Ok((self.requests().await? - before) * Duration::from_secs(60).div_duration_f64(IDLE))
    }

    async fn time_status_feedback(&self, names: &[String]) -> Result<Duration> {
        let mut times = Vec::new();
        for name in names.iter().take(SAMPLES) {
            let [_, deployment, _] = application(name, "1");
            let ready =
                self.cluster.merge(&deployment, json!({"status": {"replicas": 2, "readyReplicas": 2}}));
            let is_reported = Goal {
                name: "a work reports its ready replicas",
                count: 1,
                is_met: &|work| {
                    work.name_any() == *name && work.data["status"].to_string().contains("ReadyReplicas")
                },
            };
            times.push(self.hub.time::<ManifestWork>(ready, is_reported).await?);
        }
        times.sort();
        Ok(times[times.len() / 2])
    }

    async fn time_drift_repair(&self, name: &str) -> Result<Measurement> {
        let [settings, ..] = application(name, "1");
        let edit = self.cluster.merge(&settings, json!({"data": {"release": "edited"}}));
        let is_repaired = Goal {
            name: "drift is repaired",
            count: 1,
            is_met: &|config_map| {
                config_map.name_any() == name && config_map.data["data"] == settings["data"]
            },
        };
        let took = self.cluster.time_within::<ConfigMap>(DRIFT_LIMIT, edit, is_repaired).await?;
        Ok(took.map_or(Measurement::NotWithin(DRIFT_LIMIT), Measurement::Time))
    }

    /// The baseline. Unlike an agent, it writes no AppliedManifestWork and no status.
    async fn write_with_bare_client(&self, names: &[String]) -> Result<Duration> {
        let began = Instant::now();
        for_each(names, async |name| {
            self.hub.create(work_with_feedback(name)).await?;
            for object in application(name, "1") {
                self.cluster.create(object).await?;
            }
            Ok(())
        })
        .await?;
        Ok(began.elapsed())
    }
}

fn work_with_feedback(name: &str) -> Value {
    let mut work = work(CLUSTER, name);
    let rules = json!([{"type": "WellKnownStatus"}]);
    let deployment = json!({"group": "apps", "resource": "deployments", "namespace": HOME, "name": name});
    work["spec"]["manifestConfigs"] = json!([{"resourceIdentifier": deployment, "feedbackRules": rules}]);
    work
}
