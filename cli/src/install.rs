//! `windrose install`.

pub(crate) mod target;

use anyhow::{Context, Result, ensure};
use kube::ResourceExt;
use windrose_api::HubService;
use windrose_api::object::Object;
use windrose_api::operator::{ClusterManager, ClusterManagerSpec};
use windrose_install::hub::{CA_BUNDLE, NAMESPACE};
use windrose_install::operator::{InstallKind, cluster_manager};

use self::target::{TargetOptions, flag_or_stored, tracing};
use crate::output;

#[derive(Debug, clap::Args)]
pub(crate) struct Install {
    /// The image of the operator and of every service [default: the one they have, or else this version's]
    #[arg(long)]
    image: Option<String>,
    /// The URL at which agents reach this cluster's API server. '' unsets it [default: as before, or else that in
    /// kube-public/cluster-info]
    #[arg(long, value_name = "URL")]
    hub_url: Option<String>,
    /// Where the operator and the services send their spans, by OTLP over gRPC. '' unsets it [default: as before]
    #[arg(long, value_name = "URL")]
    otlp_endpoint: Option<String>,
    #[command(flatten)]
    target: TargetOptions,
}

impl Install {
    pub(crate) async fn run(self) -> Result<()> {
        ensure!(
            self.hub_url.iter().all(|url| url.is_empty() || url.starts_with("https://")),
            "--hub-url must begin with https://"
        );
        let target = self.target.connect().await?;
        target.check_no_other_operator(InstallKind::Hub).await?;
        let otlp_endpoint = self.otlp_endpoint.as_deref();
        let image = target.start_operator(InstallKind::Hub, self.image.as_deref(), otlp_endpoint).await?;
        let name = cluster_manager(ClusterManagerSpec::default()).name_any();
        let existing = target.get::<ClusterManager>("", &name).await?;
        let first = || ClusterManagerSpec { image: Some(image), ..ClusterManagerSpec::default() };
        let stored = existing.map_or_else(first, |manager| manager.spec);
        let manager = cluster_manager(ClusterManagerSpec {
            image: self.image.or(stored.image),
            hub_url: flag_or_stored(self.hub_url.as_deref(), stored.hub_url),
            tracing: tracing(otlp_endpoint, stored.tracing),
            ..ClusterManagerSpec::default()
        });
        let mut object = Object::of(&manager);
        // These are defaults, and must not undo what somebody has set since the last install.
        if let Some(spec) = object.body["spec"].as_object_mut() {
            spec.retain(|field, _| field != "deployOption" && field != "workConfiguration");
        }
        target.apply(&object).await?;
        target
            .wait(async || {
                let live = target.get::<ClusterManager>("", &name).await?;
                let ClusterManager { metadata, status, .. } =
                    live.context("the ClusterManager was deleted")?;
                Ok(status
                    .unwrap_or_default()
                    .hub_waits_for(metadata.generation.unwrap_or_default())
                    .map(String::from))
            })
            .await?;
        output::line(format!(
            "The hub is ready. Its API is the Service {NAMESPACE}/{}, \
             signed by the ConfigMap {CA_BUNDLE} there.",
            HubService::Gateway.object_name()
        ))
    }
}
