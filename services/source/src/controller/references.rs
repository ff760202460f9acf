//! Reads what a source names on the hub: its credentials, its values and its uploaded chart.

use std::io::Cursor;
use std::path::Path;

use anyhow::Context;
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use futures::future::OptionFuture;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use windrose_api::work::{HelmValues, Source, ValuesReference};
use windrose_app_files::helm_set::{self, ValuePath};
use windrose_app_files::helm_values;
use windrose_controller::Key;
use windrose_hub_cache::BundleStoreError;

use super::deliver::Attempt;
use super::{PollError, SourceController};
use crate::fetch::{Credentials, Files};
use crate::folder::{blocking, resolve_within};
use crate::helm::{CredentialValues, ValuesLayer};

const DEFAULT_VALUES_KEY: &str = "values.yaml";
const MAX_VALUES_FILE_BYTES: u64 = 4 << 20;

impl SourceController {
    pub(super) async fn credentials(
        &self,
        key: &Key,
        secret_name: Option<&str>,
    ) -> Result<Credentials, PollError> {
        let Some(name) = secret_name else { return Ok(Credentials::default()) };
        Credentials::from_secret(self.secret(key, name).await?).map_err(PollError::Fetch)
    }

    /// For each of `helm.values`: its text, if that is in a Secret or a ConfigMap.
    pub(super) async fn referenced_values(
        &self,
        key: &Key,
        source: &Source,
    ) -> Result<Vec<Option<String>>, PollError> {
        let mut texts = Vec::new();
        for layer in source.helm.iter().flat_map(|helm| &helm.values) {
            let Some(reference) = layer.secret.as_ref().or(layer.config_map.as_ref()) else {
                texts.push(None);
                continue;
            };
            let field = reference.key.as_deref().unwrap_or(DEFAULT_VALUES_KEY);
            let bytes = match layer.secret {
                Some(_) => self
                    .secret(key, &reference.name)
                    .await?
                    .data
                    .and_then(|mut data| Some(data.remove(field)?.0)),
                None => {
                    let ConfigMap { data, binary_data, .. } = self.config_map(key, &reference.name).await?;
                    let text = data.and_then(|mut data| Some(data.remove(field)?.into_bytes()));
                    text.or_else(|| Some(binary_data?.remove(field)?.0))
                }
            };
            let name = name_of(layer, texts.len());
            let bytes = bytes.ok_or_else(|| PollError::Fetch(format!("{name} is missing")))?;
            let text =
                windrose_document::decode(&bytes).map_err(|error| PollError::Fetch(error.in_file(&name)))?;
            texts.push(Some(text.into_owned()));
        }
        Ok(texts)
    }

    /// Reads each of `helm.values`, for the `chart` folder within `root`.
    pub(super) async fn values_layers(
        &self,
        attempt: &Attempt<'_>,
        root: &Path,
        chart: &Path,
    ) -> Result<Vec<ValuesLayer>, PollError> {
        let mut layers = Vec::new();
        let declared = attempt.source.helm.iter().flat_map(|helm| &helm.values);
        for (layer, referenced) in declared.zip(&attempt.referenced) {
            let name = name_of(layer, layers.len());
            let path = layer.target_path.as_deref().map(ValuePath::parse).transpose()?;
            let text = match (referenced, &layer.file, &layer.encrypted) {
                (Some(text), ..) => text.clone(),
                (_, Some(file), _) => {
                    let path = file
                        .strip_prefix('/')
                        .map_or_else(|| chart.join(file), |from_top| root.join(from_top));
                    let path = resolve_within(root, &path)?;
                    let name = file.clone();
                    blocking(move || read_file(&name, &path)).await?
                }
                (.., Some(bundle)) => self.stored_text(attempt.key, bundle).await?,
                _ => layer.inline.clone().unwrap_or_default(),
            };
            let is_secret =
                layer.secret.is_some() || path.as_ref().is_some_and(helm_values::is_credential_path);
            let values = match &path {
                None => helm_values::read(&name, &text)?,
                Some(_) if referenced.is_some() || layer.file.is_some() => {
                    without_final_newline(&text).into()
                }
                Some(_) => helm_set::typed(&text, layer.as_string),
            };
            layers.push(ValuesLayer {
                name,
                selector: layer.cluster_selector.clone(),
                path,
                values,
                is_secret,
            });
        }
        Ok(layers)
    }

    pub(super) async fn uploaded_chart(&self, key: &Key, bundle: &str) -> Result<Files, PollError> {
        let archive = BASE64.decode(self.stored_text(key, bundle).await?).unwrap_or_default();
        Ok(Files::of_packaged_chart(Cursor::new(archive)).await?)
    }

    /// Every credential that the app's chart has ever generated. If that bundle is lost, the revision still has its own.
    pub(super) async fn remembered_credentials(
        &self,
        Attempt { key, replica_set, .. }: &Attempt<'_>,
    ) -> Result<CredentialValues, PollError> {
        let bundle = replica_set.delivery.as_ref().and_then(|delivery| delivery.credentials.as_ref());
        match OptionFuture::from(bundle.map(|name| self.stored_text(key, name))).await {
            Some(Ok(text)) => {
                Ok(serde_json::from_str::<Vec<_>>(&text).unwrap_or_default().into_iter().collect())
            }
            Some(Err(hub @ PollError::Hub(_))) => Err(hub),
            Some(Err(_)) | None => Ok(CredentialValues::new()),
        }
    }

    async fn stored_text(&self, key: &Key, bundle: &str) -> Result<String, PollError> {
        match self.bundles.open(&key.namespace, bundle).await {
            Ok(opened) => Ok(opened
                .contents
                .text()
                .ok_or_else(|| format!("the bundle {bundle} has no chart and no values"))?),
            Err(unusable @ BundleStoreError::Unusable(..)) => Err(PollError::Fetch(unusable.to_string())),
            Err(error) => Err(PollError::Hub(error.into())),
        }
    }

    async fn secret(&self, key: &Key, name: &str) -> Result<Secret, PollError> {
        let secret = self.secrets.get(&Key::new(key.namespace.clone(), name)).await;
        secret.context("reading a source's Secret")?.ok_or_else(|| missing("Secret", name))
    }

    async fn config_map(&self, key: &Key, name: &str) -> Result<ConfigMap, PollError> {
        let config_map = self.config_maps.get(&Key::new(key.namespace.clone(), name)).await;
        config_map.context("reading a source's ConfigMap")?.ok_or_else(|| missing("ConfigMap", name))
    }
}

fn missing(kind: &str, name: &str) -> PollError {
    PollError::Fetch(format!("the {kind} {name} is missing from the rollout's hub namespace"))
}

/// What errors call the layer.
fn name_of(layer: &HelmValues, position: usize) -> String {
    let describe = |kind, ValuesReference { name, key, .. }: &ValuesReference| {
        format!("the {kind} {name}'s {}", key.as_deref().unwrap_or(DEFAULT_VALUES_KEY))
    };
    let secret = layer.secret.as_ref().map(|reference| describe("Secret", reference));
    let config_map = layer.config_map.as_ref().map(|reference| describe("ConfigMap", reference));
    let given =
        secret.or(config_map).or(layer.file.clone()).or(layer.name.clone()).or(layer.target_path.clone());
    given.unwrap_or_else(|| format!("helm.values[{position}]"))
}

/// `kubectl create secret --from-file` keeps the newline that an editor has put after a password.
fn without_final_newline(text: &str) -> &str {
    let mut lines = text.lines();
    lines.next().filter(|_| lines.next().is_none()).unwrap_or(text)
}

fn read_file(name: &str, path: &Path) -> Result<String, String> {
    if !path.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.len() <= MAX_VALUES_FILE_BYTES) {
        return Err(format!("{name} must be a file of at most {} MiB", MAX_VALUES_FILE_BYTES >> 20));
    }
    let bytes = std::fs::read(path).map_err(|error| format!("cannot read {name}: {error}"))?;
    Ok(windrose_document::decode(&bytes).map_err(|error| error.in_file(name))?.into_owned())
}
