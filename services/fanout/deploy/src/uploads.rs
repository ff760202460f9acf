//! Encrypts what a request uploads for its source: a chart, and the values that look like credentials.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use tonic::Status;
use windrose_api::work::{HelmSettings, Source};
use windrose_bundle::{BundleContents, PackedBundle};
use windrose_grpc_server::errors;
use windrose_hub_cache::BundleStore;
use windrose_proto::v1::DeployRequest;
use windrose_proto::v1::deploy_source::Location;

use crate::content::to_status;
use crate::helm;
use crate::source::non_empty;

const MAX_CHART_BYTES: usize = 32 << 20;

/// Bundles that are not stored yet.
#[derive(Default)]
pub(crate) struct Uploads(pub Vec<PackedBundle>);

impl Uploads {
    /// The `source` with the request's chart and its settings for Helm. `namespace` is the app's on the hub.
    pub(crate) async fn add_to(
        &mut self,
        mut source: Source,
        request: &DeployRequest,
        bundles: &BundleStore,
        namespace: &str,
    ) -> Result<Source, Status> {
        let Some(given) = &request.app_source else { return Ok(source) };
        let mut pack = async |text: String| {
            let packed = bundles.pack(namespace, BundleContents::of_text(&text)).await.map_err(to_status)?;
            Ok::<_, Status>(self.0.push_mut(packed).name.clone())
        };
        if let Some(Location::ChartArchive(archive)) = &given.location {
            if archive.len() > MAX_CHART_BYTES {
                return Err(errors::invalid(
                    "app_source.chart_archive",
                    format!("is larger than {} MiB", MAX_CHART_BYTES >> 20),
                ));
            }
            source.upload = Some(pack(BASE64.encode(archive)).await?);
        }
        let mut layers = Vec::new();
        for values in &given.helm_values {
            let entries = helm::read(values).map_err(|problem| errors::invalid("helm_values", problem))?;
            for (mut entry, credentials) in entries {
                if let Some(text) = credentials {
                    entry.encrypted = Some(pack(text).await?);
                }
                layers.push(entry);
            }
        }
        let old = source.helm.unwrap_or_default();
        let settings = HelmSettings {
            values: helm::merge(&old.values, layers),
            release_name: non_empty(&given.release_name).or(old.release_name),
            api_versions: if given.api_versions.is_empty() {
                old.api_versions
            } else {
                given.api_versions.clone()
            },
            ..old
        };
        source.helm = (settings != HelmSettings::default()).then_some(settings);
        Ok(source)
    }
}
