//! Turns admission on, and brings each cluster in as a user would: by invitation and acceptance.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::WebhookClientConfig;
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use kube::Api;
use kube::api::{ListParams, PostParams};
use serde_json::json;
use windrose_api::cluster::{
    CLUSTER_AVAILABLE, CLUSTER_NAME_LABEL, CLUSTER_SET_LABEL, ManagedCluster, ManagedClusterSpec,
};
use windrose_api::crds;
use windrose_rbac::Identity;

use super::{SYSTEM_NAMESPACE, Sandbox, fleet};
use crate::background::unblock;
use crate::wait::until;
use crate::{ControlPlane, Launch, Process};

impl Sandbox {
    /// Returns once the API server enforces both the policies and the webhooks, and converts by one.
    pub(super) async fn enforce_admission(&self, webhook: SocketAddr, ca_file: &Path) -> Result<()> {
        let ca = std::fs::read(ca_file)?;
        let reach = |path: &str| WebhookClientConfig {
            url: Some(format!("https://{webhook}{path}")),
            ca_bundle: Some(ByteString(ca.clone())),
            service: None,
        };
        self.hub
            .install_crds(&crds::converted(&serde_json::from_value(json!(reach(crds::CONVERSION_PATH)))?))
            .await?;
        let (mutating, validating) = windrose_admission::webhooks(SYSTEM_NAMESPACE, reach);
        let policies = windrose_admission::policies(true)
            .into_iter()
            .rev()
            .flat_map(|(policy, binding)| [json!(policy), json!(binding)]);
        self.hub.apply([json!(validating), json!(mutating)].into_iter().chain(policies)).await?;

        let clusters = Api::<ManagedCluster>::all(self.hub.client()?);
        let dry_run = PostParams { dry_run: true, field_manager: None };
        let probe = async |name| {
            clusters.create(&dry_run, &ManagedCluster::new(name, ManagedClusterSpec::default())).await
        };
        until("admission", || async {
            let labels = probe("probe").await?.metadata.labels.unwrap_or_default();
            ensure!(labels.contains_key(CLUSTER_SET_LABEL), "the webhook is not asked");
            ensure!(probe("not.valid").await.is_err(), "the policies are not enforced");
            Ok(())
        })
        .await
    }

    /// An agent that will ask to join as `name`, and manage `cluster`. `part` is `None` for both halves.
    ///
    /// It keeps its credentials in a namespace of its own, so several agents can share a cluster.
    pub async fn agent(&self, name: &str, cluster: &ControlPlane, part: Option<&str>) -> Result<Launch> {
        let namespace = if name == cluster.name() { SYSTEM_NAMESPACE } else { name };
        let mut identity = Identity::of_agent_on_cluster(namespace);
        if let Some((_, binding)) = identity.cluster_wide.as_mut().filter(|_| namespace == name) {
            binding.metadata.name = Some(format!("windrose-agent-{name}"));
        }
        let credentials = cluster.admit(&identity).await?;
        let launch =
            self.lab.windrose(&format!("{name}-agent"), &self.binary, ["agent"].into_iter().chain(part))?;
        let launch = if self.brokers.is_some() {
            self.through_broker(launch, name).await?
        } else {
            let command = self.cli(&["cluster", "token"]).await?;
            launch.env("WINDROSE_JOIN", command.split_whitespace().last().context("there is no invitation")?)
        };
        Ok(self
            .jaeger
            .collect_from(launch)
            .args(["--disable-leader-election"])
            .flag("--cluster-name", name)
            .flag("--agent-id", name)
            .flag("--namespace", namespace)
            .flag("--spoke-kubeconfig", credentials.kubeconfig())
            .flag("--hub-kubeconfig-dir", self.lab.scratch().join(format!("{name}-credentials"))))
    }

    /// Returns the agent once its cluster can be placed on.
    pub(super) async fn join(&self, number: usize, cluster: &ControlPlane) -> Result<Process> {
        let name = cluster.name();
        let hub = self.hub.client()?;
        let agent = self.agent(name, cluster, None).await?.spawn()?;
        let requests = Api::<CertificateSigningRequest>::all(hub.clone());
        let clusters = Api::<ManagedCluster>::all(hub);
        let own = ListParams::default().labels(&format!("{CLUSTER_NAME_LABEL}={name}"));
        let joining = async {
            until(&format!("{name} to ask"), || async {
                requests.list(&own).await?.items.pop().context("no request")
            })
            .await?;
            let [set, env] = fleet::labels(number);
            self.cli(&["cluster", "label", name, &set, &env]).await?;
            self.cli(&["cluster", "accept", name]).await?;
            until(&format!("{name} to be available"), || async {
                let ManagedCluster { spec, status, .. } = clusters.get(name).await?;
                let is_available = status.is_some_and(|status| status.conditions.is_true(CLUSTER_AVAILABLE));
                ensure!(is_available && spec.taints.is_empty(), "it is not available, or still tainted");
                Ok(())
            })
            .await
        };
        agent.supervise(joining).await?;
        agent.ready().await.map(|()| agent)
    }

    /// Runs a client command as the sandbox's user, and returns what it printed.
    async fn cli(&self, args: &[&str]) -> Result<String> {
        let mut command = self.lab.command(&self.binary)?;
        command.args(args).envs(self.env());
        let output = unblock(move || command.output().context("cannot run windrose")).await?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "`windrose {}` failed: {}", args.join(" "), complaint.trim());
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}
