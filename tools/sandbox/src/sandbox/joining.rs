//! Turns admission on, and brings each cluster in as a user would: with a join token, and then by accepting it.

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
use windrose_rbac::ServiceIdentity;

use super::{SYSTEM_NAMESPACE, Sandbox, fleet};
use crate::background::run_blocking;
use crate::wait::until;
use crate::{ControlPlane, Process, ProcessSpec};

impl Sandbox {
    /// Returns once the API server enforces both the policies and the webhooks, and CRDs use the conversion webhook.
    pub(super) async fn enforce_admission(&self, unserved: &[&str]) -> Result<()> {
        let webhook = self.webhook.address();
        let ca = std::fs::read(&self.tls.ca_file)?;
        let client_config = |path: &str| WebhookClientConfig {
            url: Some(format!("https://{webhook}{path}")),
            ca_bundle: Some(ByteString(ca.clone())),
            service: None,
        };
        self.hub
            .install_crds(&crds::with_conversion_webhook(&serde_json::from_value(json!(client_config(
                crds::CONVERSION_PATH
            )))?))
            .await?;
        let (mut mutating, mut validating) = windrose_admission::webhooks(SYSTEM_NAMESPACE, client_config);
        let is_served =
            |config: &WebhookClientConfig| unserved.iter().all(|path| client_config(path) != *config);
        validating.webhooks.get_or_insert_default().retain(|hook| is_served(&hook.client_config));
        mutating.webhooks.get_or_insert_default().retain(|hook| is_served(&hook.client_config));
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
            ensure!(
                labels.contains_key(CLUSTER_SET_LABEL),
                "the API server does not call the mutating webhook"
            );
            ensure!(probe("not.valid").await.is_err(), "the policies are not enforced");
            Ok(())
        })
        .await
    }

    /// An agent that will ask to join as `name`, and manage `cluster`. With no `component`, it runs both.
    ///
    /// It keeps its credentials in a namespace of its own, so several agents can share a cluster.
    pub async fn agent(
        &self,
        name: &str,
        cluster: &ControlPlane,
        component: Option<&str>,
    ) -> Result<ProcessSpec> {
        let namespace = if name == cluster.name() { SYSTEM_NAMESPACE } else { name };
        let mut identity = ServiceIdentity::of_agent_on_cluster(namespace);
        if let Some((_, binding)) = identity.cluster_wide.as_mut().filter(|_| namespace == name) {
            binding.metadata.name = Some(format!("windrose-agent-{name}"));
        }
        let credentials = cluster.install_identity(&identity).await?;
        let spec = self.group.windrose(
            &format!("{name}-agent"),
            &self.binary,
            ["agent"].into_iter().chain(component),
        )?;
        let spec = if self.brokers.is_some() {
            self.configure_broker_join(spec, name).await?
        } else {
            let command = self.cli(&["cluster", "token"]).await?;
            spec.env(
                "WINDROSE_JOIN",
                command
                    .split_whitespace()
                    .last()
                    .context("`windrose cluster token` printed no join token")?,
            )
        };
        Ok(self
            .jaeger
            .collect_from(spec)
            .args(["--disable-leader-election"])
            .flag("--cluster-name", name)
            .flag("--agent-id", name)
            .flag("--namespace", namespace)
            .flag("--spoke-kubeconfig", credentials.kubeconfig())
            .flag("--hub-kubeconfig-dir", self.group.scratch().join(format!("{name}-credentials"))))
    }

    /// Joins a cluster, and returns its agent once placements can select the cluster.
    pub(super) async fn join(&self, number: usize, cluster: &ControlPlane) -> Result<Process> {
        let name = cluster.name();
        let hub = self.hub.client()?;
        let agent = self.agent(name, cluster, None).await?.spawn()?;
        let requests = Api::<CertificateSigningRequest>::all(hub.clone());
        let clusters = Api::<ManagedCluster>::all(hub);
        let own = ListParams::default().labels(&format!("{CLUSTER_NAME_LABEL}={name}"));
        let joining = async {
            until(&format!("{name} to ask to join"), || async {
                requests.list(&own).await?.items.pop().context("the cluster has no CertificateSigningRequest")
            })
            .await?;
            let [cluster_set, env] = fleet::labels(number);
            self.cli(&["cluster", "label", name, &cluster_set, &env]).await?;
            self.cli(&["cluster", "accept", name]).await?;
            until(&format!("{name} to be available"), || async {
                let ManagedCluster { spec, status, .. } = clusters.get(name).await?;
                let is_available = status.is_some_and(|status| status.conditions.is_true(CLUSTER_AVAILABLE));
                ensure!(
                    is_available && spec.taints.is_empty(),
                    "cluster {name} is not available, or still tainted"
                );
                Ok(())
            })
            .await
        };
        agent.supervise(joining).await?;
        agent.ready().await.map(|()| agent)
    }

    /// Runs a client command as the sandbox's user, and returns what it printed.
    async fn cli(&self, args: &[&str]) -> Result<String> {
        let mut command = self.group.command(&self.binary)?;
        command.args(args).envs(self.env());
        let output = run_blocking(move || command.output().context("cannot run windrose")).await?;
        let stderr = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "`windrose {}` failed: {}", args.join(" "), stderr.trim());
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}
