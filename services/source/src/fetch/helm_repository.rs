//! A Helm repository: an index.yaml, and the packaged charts that it links to.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read};
use std::sync::Arc;

use flate2::read::MultiGzDecoder;
use http::header::{ACCEPT_ENCODING, IF_NONE_MATCH};
use http::{HeaderMap, HeaderValue, Method, StatusCode, Uri};
use ipnet::IpNet;
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::sync::Semaphore;

use super::http::{Download, HttpClient, HttpResponse, join};
use super::version::{highest, name_highest};
use super::{Credentials, Files, Location, LocationKind, SourceVersion};
use crate::folder::{FileBudget, GZIP_MAGIC, blocking};

/// A large index takes seconds, and twice its size in memory.
static PARSE_PERMITS: Semaphore = Semaphore::const_new(2);

/// One URL, with the credentials for it.
struct Resource {
    client: HttpClient,
    url: Uri,
    authorization: Option<String>,
}

pub(super) struct HelmRepository {
    index: Resource,
    /// The last index, with its ETag.
    last: Mutex<Option<(HeaderValue, Arc<Index>)>>,
}

/// A packaged chart.
pub(super) struct ChartArchive {
    archive: Resource,
    /// As the index has it, if it does.
    digest: Option<String>,
}

/// What is kept of an index.yaml.
#[derive(Deserialize)]
pub(super) struct Index {
    entries: HashMap<String, Option<Vec<IndexEntry>>>,
}

#[derive(Deserialize)]
struct IndexEntry {
    version: Option<Box<str>>,
    urls: Option<Box<[Box<str>]>>,
    digest: Option<Box<str>>,
}

impl Resource {
    fn new(url: Uri, credentials: &Credentials, networks: Arc<[IpNet]>) -> Result<Self, String> {
        let client = HttpClient::new(credentials, networks)?;
        Ok(Self { client, url, authorization: credentials.authorization.clone() })
    }

    async fn get(&self, headers: HeaderMap) -> Result<HttpResponse, String> {
        self.client.send(Method::GET, &self.url, headers, self.authorization.as_deref()).await
    }
}

impl HelmRepository {
    pub(super) fn new(
        location: &Location,
        credentials: &Credentials,
        networks: Arc<[IpNet]>,
    ) -> Result<Self, String> {
        Ok(Self {
            index: Resource::new(index_url(location)?, credentials, networks)?,
            last: Mutex::default(),
        })
    }

    /// Downloads it only if it has changed.
    pub(super) async fn index(&self) -> Result<Arc<Index>, String> {
        let last = self.last.lock().clone();
        let mut headers = HeaderMap::from_iter([(ACCEPT_ENCODING, HeaderValue::from_static("gzip"))]);
        headers.extend(last.as_ref().map(|(tag, _)| (IF_NONE_MATCH, tag.clone())));
        let response = self.index.get(headers).await?;
        if let Some((_, index)) = last.filter(|_| response.status() == StatusCode::NOT_MODIFIED) {
            return Ok(index);
        }
        let tag = response.header("etag").and_then(|tag| HeaderValue::try_from(tag).ok());
        let Download { file, .. } = response.success(self.index.url.path())?.download().await?;
        let _permit = PARSE_PERMITS.acquire().await;
        let index = Arc::new(blocking(move || Index::read(BufReader::new(file))).await?);
        *self.last.lock() = tag.map(|tag| (tag, index.clone()));
        Ok(index)
    }
}

impl Index {
    fn read(mut file: impl BufRead) -> Result<Self, String> {
        let is_compressed = file.fill_buf().is_ok_and(|start| start.starts_with(&GZIP_MAGIC));
        let file: Box<dyn Read> =
            if is_compressed { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
        let mut text = String::new();
        let read = file.take(FileBudget::MAX_BYTES + 1).read_to_string(&mut text);
        if read.is_err() || text.len() as u64 > FileBudget::MAX_BYTES {
            return Err(format!(
                "index.yaml is not text, or is larger than {} MiB",
                FileBudget::MAX_BYTES >> 20
            ));
        }
        // Its size limits the number of its values.
        let budget = serde_saphyr::budget! { max_events: text.len() * 2 + 8, max_nodes: text.len() + 8 };
        let options = serde_saphyr::options! { budget: budget, with_snippet: false };
        serde_saphyr::from_str_with_options(&text, options).map_err(|error| {
            let line = error.location().map_or(1, |location| location.line());
            format!("index.yaml:{line}: this is not the index of a Helm repository")
        })
    }

    /// The chart's version, and where its files are.
    pub(super) fn resolve(&self, location: &Location) -> Result<(String, Location), String> {
        let chart = &location.chart;
        let entries = self.entries.get(chart).and_then(Option::as_ref);
        let entries = entries.ok_or_else(|| format!("the repository has no chart {chart}"))?;
        let range = location.range.as_deref().or(location.r#ref.as_deref()).unwrap_or("*");
        let usable = entries.iter().filter_map(|entry| {
            let version = entry.version.as_deref()?;
            Some((version, (version, entry.urls.as_ref()?.first()?, entry.digest.as_deref())))
        });
        let (version, link, digest) = highest(usable.clone(), range)?.ok_or_else(|| {
            format!(
                "the chart {chart} has no version in {range}{}",
                name_highest(usable.map(|(name, _)| name))
            )
        })?;
        let files = if link.starts_with("oci://") {
            Location {
                kind: LocationKind::Oci,
                url: link.to_string(),
                r#ref: Some(version.replace('+', "_")),
                ..Location::default()
            }
        } else {
            let digits =
                digest.map(|digest| digest.trim_start_matches("sha256:")).filter(|digits| digits.len() == 64);
            let url = join(&index_url(location)?, link)?.to_string();
            let r#ref = digits.map(|digits| format!("sha256:{}", digits.to_ascii_lowercase()));
            Location { kind: LocationKind::Archive, url, r#ref, ..Location::default() }
        };
        Ok((version.to_owned(), files))
    }
}

impl ChartArchive {
    pub(super) fn new(
        location: &Location,
        credentials: &Credentials,
        networks: Arc<[IpNet]>,
    ) -> Result<Self, String> {
        let url = location.url.parse().map_err(|_| "the index links to something that is no URL")?;
        Ok(Self { archive: Resource::new(url, credentials, networks)?, digest: location.r#ref.clone() })
    }

    pub(super) async fn resolve(&self) -> Result<SourceVersion, String> {
        let digest = match &self.digest {
            Some(digest) => digest.clone(),
            None => self.get().await?.digest,
        };
        Ok(SourceVersion { r#ref: None, digest })
    }

    pub(super) async fn download(&self, expected: &str) -> Result<Files, String> {
        let Download { file, digest } = self.get().await?;
        if digest != expected {
            return Err(format!(
                "the chart's archive has the digest {digest}, which is not that in the index"
            ));
        }
        Files::of_packaged_chart(file).await
    }

    async fn get(&self) -> Result<Download, String> {
        self.archive.get(HeaderMap::new()).await?.success(self.archive.url.path())?.download().await
    }
}

fn index_url(location: &Location) -> Result<Uri, String> {
    let folder = location.url.trim_end_matches("/index.yaml").trim_end_matches('/');
    let url = format!("{folder}/index.yaml").parse().ok();
    url.filter(|url: &Uri| matches!(url.scheme_str(), Some("https" | "http")) && url.query().is_none())
        .ok_or_else(|| "the URL of a Helm repository must be like https://charts.example.com".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_index_may_link_to_its_own_folder_another_host_or_a_registry() {
        let text = "
entries:
  empty:
  shop:
  - {version: 1.0.0, urls: [../shop-1.0.0.tgz], created: 2024-01-01T00:00:00Z}
  - {version: 1.1.0, urls: ['https://cdn.example.com/shop.tgz?a=b']}
  - {version: 2.0.0+a, urls: ['oci://example.com/shop']}
  - {version: 3.0.0, urls: []}
  - {version: 4.0}";
        let index = Index::read(text.as_bytes()).unwrap();
        for (chart, range, expected) in [
            ("shop", "1.0", "Archive https://example.com/shop-1.0.0.tgz"),
            ("shop", "^1", "Archive https://cdn.example.com/shop.tgz?a=b"),
            ("shop", "*", "Oci oci://example.com/shop"),
            ("shop", "^3", "the chart shop has no version in ^3 (its highest are 2.0.0+a, 1.1.0, 1.0.0)"),
            ("empty", "*", "the repository has no chart empty"),
        ] {
            let found = index.resolve(&Location::of_dependency("https://example.com/charts/", chart, range));
            assert_eq!(found.map_or_else(|why| why, |(_, at)| format!("{:?} {}", at.kind, at.url)), expected);
        }
        assert!(Index::read(&b"<html>Sign in</html>"[..]).is_err_and(|why| why.contains("not the index")));
    }
}
