//! Pulls charts and artifacts from an OCI registry.

mod cosign;
mod reference;
mod registry;

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use http::{Method, StatusCode};
use ipnet::IpNet;
use serde::Deserialize;

use self::reference::{OciReference, is_digest};
use self::registry::Registry;
use super::http::{Download, digest_of};
use super::version::{highest, name_highest};
use super::{Credentials, Files, Location, SourceVersion};
use crate::folder::{FileBudget, GZIP_MAGIC, blocking, inner_path, private_folder, read_archive, write_file};

const CHART_LAYER: &str = "application/vnd.cncf.helm.chart.content.v1.tar+gzip";
/// `oras push` names a layer's file by this annotation.
const TITLE_ANNOTATION: &str = "org.opencontainers.image.title";
const DEFAULT_TAG: &str = "latest";
const MAX_LAYERS: usize = 200;
const MAX_TAG_PAGES: usize = 200;

/// One repository of a registry, and which of its versions is wanted.
pub(super) struct OciRepository {
    registry: Registry,
    reference: OciReference,
    range: Option<String>,
}

/// An image manifest, or an index of them.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Manifest {
    layers: Vec<Descriptor>,
    manifests: Vec<Descriptor>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Descriptor {
    media_type: String,
    digest: String,
    annotations: HashMap<String, String>,
}

impl OciRepository {
    pub(super) fn new(
        location: &Location,
        credentials: &Credentials,
        networks: Arc<[IpNet]>,
    ) -> Result<Self, String> {
        let mut reference = OciReference::parse(&location.url)?;
        if location.range.is_some() && (reference.tag.is_some() || reference.digest.is_some()) {
            return Err("give a version, or a URL that ends in a tag or a digest, and not both".to_owned());
        }
        reference.tag = reference.tag.or_else(|| location.r#ref.clone());
        let registry = Registry::new(&reference, location.plain_http, credentials, networks)?;
        Ok(Self { registry, reference, range: location.range.clone() })
    }

    pub(super) async fn resolve(&self) -> Result<SourceVersion, String> {
        let OciReference { repository, tag, digest, .. } = &self.reference;
        if let Some(digest) = digest.clone() {
            return Ok(SourceVersion { r#ref: tag.clone(), digest });
        }
        let tag = match tag {
            Some(tag) => tag.clone(),
            None => self.choose_tag().await?,
        };
        // Registries limit how often a manifest is downloaded, and do not count a HEAD.
        let path = format!("manifests/{tag}");
        let subject = format!("{repository}:{tag}");
        let head = self.registry.send(Method::HEAD, &path).await?.success(&subject)?;
        let digest = match head.header("docker-content-digest").filter(|digest| is_digest(digest)) {
            Some(digest) => digest.to_owned(),
            None => {
                digest_of(&self.registry.send(Method::GET, &path).await?.success(&subject)?.bytes().await?)
            }
        };
        Ok(SourceVersion { r#ref: Some(tag), digest })
    }

    async fn choose_tag(&self) -> Result<String, String> {
        let tags = self.tags().await?;
        if self.range.is_none() && tags.iter().any(|tag| tag == DEFAULT_TAG) {
            return Ok(DEFAULT_TAG.to_owned());
        }
        let range = self.range.as_deref().unwrap_or("*");
        if self.range.is_none() && name_highest(tags.iter().map(String::as_str)).is_empty() {
            return Err(format!(
                "{} has no tag {DEFAULT_TAG}, and none that is a version; end the URL in :TAG",
                self.reference.repository
            ));
        }
        let found = highest(tags.iter().map(|tag| (tag.as_str(), tag)), range)?.cloned();
        found.ok_or_else(|| {
            format!(
                "no tag of {} has a version in {range}{}",
                self.reference.repository,
                name_highest(tags.iter().map(String::as_str))
            )
        })
    }

    async fn tags(&self) -> Result<Vec<String>, String> {
        #[derive(Deserialize)]
        struct Page {
            tags: Option<Vec<String>>,
        }
        let mut tags = Vec::new();
        let mut path = "tags/list?n=1000".to_owned();
        for _ in 0..MAX_TAG_PAGES {
            let response = self.registry.send(Method::GET, &path).await?;
            let response = response.success(&format!("repository {}", self.reference.repository))?;
            // Like `</v2/shop/tags/list?last=1.0&n=1000>; rel="next"`.
            let next = response
                .header("link")
                .and_then(|link| Some(link.split_once('?')?.1.split_once('>')?.0.to_owned()));
            let page: Page = serde_json::from_slice(&response.bytes().await?)
                .map_err(|_| self.registry.not_a_registry())?;
            // Signatures have tags too, and only these can be chosen.
            let is_version =
                |tag: &String| tag.trim_start_matches('v').starts_with(|c: char| c.is_ascii_digit());
            tags.extend(page.tags.into_iter().flatten().filter(|tag| tag == DEFAULT_TAG || is_version(tag)));
            let Some(query) = next.filter(|_| tags.len() < MAX_TAG_PAGES * 1000) else { return Ok(tags) };
            path = format!("tags/list?{query}");
        }
        Err(format!(
            "{} has more than {MAX_TAG_PAGES} pages of tags; give one in the URL",
            self.reference.repository
        ))
    }

    pub(super) async fn pull(&self, digest: &str) -> Result<Files, String> {
        let manifest = self.manifest(&format!("manifests/{digest}")).await?;
        let layers = manifest.ok_or_else(|| format!("{} has no {digest}", self.reference.repository))?.layers;
        if let Some(chart) = layers.iter().find(|layer| layer.media_type == CHART_LAYER) {
            return Files::of_packaged_chart(self.blob(chart).await?).await;
        }
        if layers.is_empty() || layers.len() > MAX_LAYERS {
            return Err(format!("it is not a chart, or an artifact of 1 to {MAX_LAYERS} layers"));
        }
        let folder = Arc::new(private_folder()?);
        let mut budget = FileBudget::default();
        for layer in layers {
            let blob = self.blob(&layer).await?;
            let folder = folder.clone();
            let unpack = move || unpack_layer(&layer, blob, folder.path(), &mut budget).map(|()| budget);
            budget =
                blocking(unpack).await.map_err(|why| format!("the artifact cannot be unpacked: {why}"))?;
        }
        Ok(Files::Unpacked(folder))
    }

    /// `None` if the registry does not have it. One that is asked for by its digest is checked against that.
    async fn manifest(&self, path: &str) -> Result<Option<Manifest>, String> {
        let response = self.registry.send(Method::GET, path).await?;
        if response.status() == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        let bytes = response.success(path)?.bytes().await?;
        if let Some(digest) = path.strip_prefix("manifests/").filter(|name| is_digest(name)) {
            check_digest(digest, &digest_of(&bytes))?;
        }
        serde_json::from_slice(&bytes).map_err(|_| self.registry.not_a_registry())
    }

    async fn blob(&self, Descriptor { digest: expected, .. }: &Descriptor) -> Result<File, String> {
        if !is_digest(expected) {
            return Err("a layer has no SHA-256 digest".to_owned());
        }
        let response = self.registry.send(Method::GET, &format!("blobs/{expected}")).await?;
        let Download { file, digest } = response.success(&format!("layer {expected}"))?.download().await?;
        check_digest(expected, &digest).map(|()| file)
    }
}

fn check_digest(expected: &str, found: &str) -> Result<(), String> {
    (found == expected)
        .then_some(())
        .ok_or_else(|| format!("the registry has sent other bytes than those of {expected}"))
}

/// A layer is an archive, as `flux push artifact` and `oras push FOLDER` write, or else one file.
fn unpack_layer(
    layer: &Descriptor,
    blob: File,
    folder: &Path,
    budget: &mut FileBudget,
) -> Result<(), String> {
    let mut blob = BufReader::new(blob);
    if blob.fill_buf().is_ok_and(|start| start.starts_with(&GZIP_MAGIC)) {
        return read_archive(blob, true, budget)?
            .iter()
            .try_for_each(|(path, bytes)| write_file(folder, path, bytes));
    }
    let name = layer
        .annotations
        .get(TITLE_ANNOTATION)
        .ok_or("a layer is no gzipped archive, and has no file name")?;
    let mut bytes = Vec::new();
    budget.spend(blob.read_to_end(&mut bytes).map_err(|error| error.to_string())? as u64)?;
    write_file(folder, &inner_path(Path::new(name))?, &bytes)
}
