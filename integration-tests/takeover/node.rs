//! Plays the kubelet and the Deployment controller: a Deployment that has replicas gets one process and Pod.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Result;
use http::Method;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::task::JoinHandle;
use windrose_sandbox::{ControlPlane, Process, ProcessGroup};

use super::pod::{Container, Product};
use super::text;
use crate::support::Rest;

const SYNC: Duration = Duration::from_millis(400);

#[derive(Default)]
pub(super) struct NodeState {
    /// A workload with this image never becomes available.
    pub unavailable_image: Option<&'static str>,
    /// Each time that a component of one product began while its counterpart in the other still ran.
    pub overlaps: Vec<String>,
    /// By the path of its Pod.
    running_pods: BTreeMap<String, RunningPod>,
}

struct RunningPod {
    product: Product,
    role: &'static str,
    process: Weak<Process>,
}

pub(super) struct Node {
    pub state: Arc<Mutex<NodeState>>,
    task: JoinHandle<()>,
}

impl Node {
    pub(super) fn start(process_group: &ProcessGroup, plane: &Arc<ControlPlane>, ocm: PathBuf) -> Self {
        let state = Arc::<Mutex<NodeState>>::default();
        let rest = Rest::of(plane);
        let process_group = process_group.clone();
        let plane = plane.clone();
        let mut kubelet = Kubelet {
            process_group,
            plane,
            rest,
            ocm,
            state: state.clone(),
            pods: BTreeMap::new(),
            started: 0,
        };
        let task = tokio::spawn(async move {
            loop {
                if let Err(error) = kubelet.sync().await {
                    eprintln!("the node of {} will try again: {error:#}", kubelet.plane.name());
                }
                tokio::time::sleep(SYNC).await;
            }
        });
        Self { state, task }
    }

    /// The products that have a running process.
    pub(super) fn products(&self) -> BTreeSet<Product> {
        self.state.lock().running_pods.values().map(|pod| pod.product).collect()
    }

    /// The path and the log of each running pod.
    pub(super) fn logs(&self) -> Vec<(String, String)> {
        let state = self.state.lock();
        state
            .running_pods
            .iter()
            .filter_map(|(pod, running)| Some((pod.clone(), running.process.upgrade()?.log())))
            .collect()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.task.abort();
    }
}

struct Kubelet {
    process_group: ProcessGroup,
    plane: Arc<ControlPlane>,
    rest: Rest,
    ocm: PathBuf,
    state: Arc<Mutex<NodeState>>,
    /// By [`identity`].
    pods: BTreeMap<String, Pod>,
    started: usize,
}

struct Pod {
    path: String,
    container: Container,
    is_ready: bool,
}

fn identity(deployment: &Value) -> String {
    format!("{}{}", deployment["metadata"]["uid"], deployment["spec"]["template"])
}

impl Kubelet {
    async fn sync(&mut self) -> Result<()> {
        let deployments = self.rest.list("/apis/apps/v1/deployments").await?;
        let wanted: BTreeSet<_> = deployments
            .iter()
            .filter(|deployment| deployment["spec"]["replicas"] != 0)
            .map(identity)
            .collect();
        let must_end = |id: &String, pod: &mut Pod| {
            !wanted.contains(id) || pod.container.process.exit_status().is_some()
        };
        for (_, pod) in self.pods.extract_if(.., must_end) {
            tokio::spawn(end(pod, self.rest.clone(), self.state.clone()));
        }
        for deployment in &deployments {
            let image = deployment["spec"]["template"]["spec"]["containers"][0]["image"].as_str();
            match Product::of(deployment) {
                Some(product) if wanted.contains(&identity(deployment)) => {
                    let is_ready = self.run(deployment, product).await.unwrap_or_else(|error| {
                        eprintln!("{} cannot start yet: {error:#}", deployment["metadata"]["name"]);
                        false
                    });
                    self.report(deployment, is_ready).await?;
                }
                _ if self.state.lock().unavailable_image == image => {}
                _ => self.report(deployment, true).await?,
            }
        }
        Ok(())
    }

    /// Returns whether its pod is ready.
    async fn run(&mut self, deployment: &Value, product: Product) -> Result<bool> {
        if let Some(pod) = self.pods.get_mut(&identity(deployment)) {
            pod.is_ready = pod.is_ready || pod.container.is_ready().await;
            return Ok(pod.is_ready);
        }
        self.started += 1;
        let [namespace, name] = ["namespace", "name"].map(|field| text(&deployment["metadata"][field]));
        let pods = format!("/api/v1/namespaces/{namespace}/pods");
        let own = format!("{name}-{}", self.started);
        let mut pod = deployment["spec"]["template"].clone();
        pod["metadata"]["name"] = own.as_str().into();
        self.rest.send(Method::POST, &pods, Some(pod)).await?;
        let path = format!("{pods}/{own}");
        let container =
            match Container::start(&self.process_group, &self.plane, &self.ocm, deployment, &own).await {
                Ok(container) => container,
                Err(error) => return self.rest.send(Method::DELETE, &path, None).await.and(Err(error)),
            };
        let job = match namespace {
            _ if name.ends_with("webhook") => "webhook",
            "open-cluster-management-hub" | "open-cluster-management-agent" => "controller",
            _ => "operator",
        };
        let mut state = self.state.lock();
        let rivals = state
            .running_pods
            .iter()
            .filter(|(_, other)| other.product != product && other.role == job && job != "webhook");
        let overlaps: Vec<_> = rivals.map(|(rival, _)| format!("{path} began beside {rival}")).collect();
        state.overlaps.extend(overlaps);
        state.running_pods.insert(
            path.clone(),
            RunningPod { product, role: job, process: Arc::downgrade(&container.process) },
        );
        self.pods.insert(identity(deployment), Pod { path, container, is_ready: false });
        Ok(false)
    }

    /// Writes the Deployment's status. Like the real controller, does not count a pod that is ending.
    async fn report(&self, deployment: &Value, is_ready: bool) -> Result<()> {
        let metadata = &deployment["metadata"];
        let live = &deployment["status"];
        let all = deployment["spec"]["replicas"].as_i64().unwrap_or_default();
        let ready = if is_ready { all } else { 0 };
        if live["observedGeneration"] == metadata["generation"]
            && live["readyReplicas"].as_i64().unwrap_or(0) == ready
        {
            return Ok(());
        }
        let status = json!({
            "observedGeneration": metadata["generation"],
            "replicas": all,
            "updatedReplicas": all,
            "readyReplicas": ready,
            "availableReplicas": ready,
            "unavailableReplicas": all - ready,
        });
        let [namespace, name] = ["namespace", "name"].map(|field| text(&metadata[field]));
        let path = format!("/apis/apps/v1/namespaces/{namespace}/deployments/{name}/status");
        let patch = json!({"metadata": {"uid": metadata["uid"]}, "status": status});
        self.rest.send(Method::PATCH, &path, Some(patch)).await.map(drop)
    }
}

/// The Pod goes only after its process has.
async fn end(Pod { path, container, .. }: Pod, rest: Rest, state: Arc<Mutex<NodeState>>) {
    if let Some(status) = container.process.exit_status() {
        eprintln!("{} has ended by itself ({status})", container.process.name());
    } else if let Err(error) = container.process.stop().await {
        eprintln!("{error:#}");
    }
    state.lock().running_pods.remove(&path);
    rest.delete(&path).await;
}
