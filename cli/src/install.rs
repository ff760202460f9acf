//! `windrose install`.

mod broker;
pub(crate) mod hub_url;
pub(crate) mod target;

use std::path::Path;

use anyhow::{Context, Result};
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use windrose_api::HubService;
use windrose_api::object::Object;
use windrose_api::operator::{ClusterManager, ClusterManagerSpec};
use windrose_controller::simplify_api_error;
use windrose_install::hub::{CA_BUNDLE, NAMESPACE};
use windrose_install::operator::{InstallKind, cluster_manager};

use self::target::{InstallTarget, TargetOptions, flag_or_stored, parse_otlp_endpoint, tracing};
use crate::{ca_file, output};

#[derive(Debug, clap::Args)]
pub(crate) struct Install {
    /// The image of the operator and of every service [default: the one they have, or else this version's]
    #[arg(long)]
    image: Option<String>,
    /// The URL at which agents reach this cluster's API server. '' unsets it [default: as before, or else that in
    /// kube-public/cluster-info, or else the kubeconfig's]
    #[arg(long, value_name = "URL", value_parser = hub_url::parse)]
    hub_url: Option<String>,
    /// The PEM certificates of the CAs of that URL. '' unsets them [default: as before, or else the cluster's own]
    #[arg(long, value_name = "FILE")]
    hub_ca: Option<String>,
    /// Have clusters join through the hub's broker, as they must on EKS. It gets a load balancer, unless you lead
    /// port 443 of a HOST to it
    #[arg(long, value_name = "HOST", value_parser = broker::parse_host)]
    broker: Option<Option<String>>,
    /// Where the operator and the services send their spans, by OTLP over gRPC. '' unsets it [default: as before]
    #[arg(long, value_name = "URL", value_parser = parse_otlp_endpoint)]
    otlp_endpoint: Option<String>,
    #[command(flatten)]
    target: TargetOptions,
}

impl Install {
    pub(crate) async fn run(self) -> Result<()> {
        let hub_ca = match self.hub_ca.as_deref() {
            None | Some("") => self.hub_ca.clone(),
            Some(file) => Some(ca_file::read("--hub-ca", Path::new(file))?),
        };
        let target = self.target.connect().await?;
        target.check_version(InstallKind::Hub)?;
        target.check_no_other_operator(InstallKind::Hub).await?;
        if let Some(url) = &self.hub_url {
            hub_url::check_not_cluster_ip(&target, url).await?;
        }
        let otlp_endpoint = self.otlp_endpoint.as_deref();
        let image = target.start_operator(InstallKind::Hub, self.image.as_deref(), otlp_endpoint).await?;
        let name = cluster_manager(ClusterManagerSpec::default()).name_any();
        let existing = target.get::<ClusterManager>("", &name).await?;
        let stored = match existing {
            Some(manager) => manager.spec,
            None => ClusterManagerSpec {
                image: Some(image),
                hub_url: hub_url::of_kubeconfig(&target).await?,
                ..ClusterManagerSpec::default()
            },
        };
        let broker_patch = self.broker.as_ref().map(|host| broker::patch(&stored, host.as_deref()));
        let manager = cluster_manager(ClusterManagerSpec {
            image: self.image.or(stored.image),
            hub_url: flag_or_stored(self.hub_url.as_deref(), stored.hub_url),
            hub_ca: flag_or_stored(hub_ca.as_deref(), stored.hub_ca),
            tracing: tracing(otlp_endpoint, stored.tracing),
            ..ClusterManagerSpec::default()
        });
        let mut object = Object::of(&manager);
        // These are defaults, and must not undo what somebody has set since the last install.
        if let Some(spec) = object.body["spec"].as_object_mut() {
            spec.retain(|field, _| field != "deployOption" && field != "workConfiguration");
        }
        target.apply(&object).await?;
        // What is applied would be removed by the next install that lacks the flag, and the broker with it.
        if let Some(patch) = &broker_patch {
            let managers = Api::<ClusterManager>::all(target.client.clone());
            let patched = managers.patch(&name, &PatchParams::default(), &Patch::Merge(patch)).await;
            patched.map_err(simplify_api_error).context("turning the broker on")?;
        }
        target.wait(async || wait_reason(&target, &name, broker_patch.is_some()).await).await?;
        if let Some(address) = broker::address(&broker::registration(&target).await?) {
            output::line(format!("Agents reach the broker at {address}."))?;
        }
        output::line(format!(
            "The hub is ready. Its API is the Service {NAMESPACE}/{}, \
             signed by the ConfigMap {CA_BUNDLE} there.",
            HubService::Gateway.object_name()
        ))
    }
}

/// What the hub still waits for. `None` once it is ready.
async fn wait_reason(target: &InstallTarget, name: &str, needs_broker: bool) -> Result<Option<String>> {
    let live = target.get::<ClusterManager>("", name).await?;
    let ClusterManager { metadata, status, .. } = live.context("the ClusterManager was deleted")?;
    let status = status.unwrap_or_default();
    let reason = status.hub_waits_for(metadata.generation.unwrap_or_default());
    if reason.is_none() && needs_broker {
        return Ok(broker::wait_reason(&broker::registration(target).await?).map(String::from));
    }
    Ok(reason.map(String::from))
}
