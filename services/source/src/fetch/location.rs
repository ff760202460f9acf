//! Where a source is, in one form for all kinds. No I/O.

use serde::Serialize;
use windrose_api::hash;
use windrose_api::work::{GitSource, HelmRepositorySource, OciSource, Source};

/// A repository, and which of its versions is wanted.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Location {
    pub kind: LocationKind,
    pub url: String,
    /// In a Helm repository: the chart's name.
    pub chart: String,
    /// A branch, a tag, a commit or a digest.
    pub r#ref: Option<String>,
    /// Of semantic versions.
    pub range: Option<String>,
    pub path: String,
    #[serde(skip)]
    pub secret_name: Option<String>,
    #[serde(skip)]
    pub plain_http: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub(crate) enum LocationKind {
    Git,
    Oci,
    HelmRepository,
    /// A packaged chart that a Helm repository's index names.
    Archive,
    /// `url` is the name of a bundle.
    #[default]
    Upload,
}

impl Location {
    pub(crate) fn of(source: &Source) -> Self {
        let at = |kind, url, range, secret_name| Self { kind, url, range, secret_name, ..Self::default() };
        if let Some(GitSource { url, r#ref, version, path, secret_name }) = source.git.clone() {
            Self { r#ref, path: path.unwrap_or_default(), ..at(LocationKind::Git, url, version, secret_name) }
        } else if let Some(OciSource { url, version, path, secret_name, plain_http }) = source.oci.clone() {
            Self {
                plain_http,
                path: path.unwrap_or_default(),
                ..at(LocationKind::Oci, url, version, secret_name)
            }
        } else if let Some(HelmRepositorySource { url, chart, version, secret_name }) =
            source.helm_repository.clone()
        {
            Self { chart, ..at(LocationKind::HelmRepository, url, version, secret_name) }
        } else {
            at(LocationKind::Upload, source.upload.clone().unwrap_or_default(), None, None)
        }
    }

    /// For a chart that a Chart.yaml depends on.
    pub(crate) fn of_dependency(repository: &str, chart: &str, range: &str) -> Self {
        let repository = repository.trim_end_matches('/');
        let (kind, url) = match repository.starts_with("oci://") {
            true => (LocationKind::Oci, format!("{repository}/{chart}")),
            false => (LocationKind::HelmRepository, repository.to_owned()),
        };
        Self { kind, url, chart: chart.to_owned(), range: Some(range.to_owned()), ..Self::default() }
    }

    /// New credentials do not change it.
    pub(crate) fn hash(&self) -> String {
        hash::of_json(serde_json::json!(self))
    }

    /// Equal for the locations that one listing serves.
    pub(super) fn listing_key(&self) -> String {
        let is_listed_whole = matches!(self.kind, LocationKind::Git | LocationKind::HelmRepository);
        let wanted = (!is_listed_whole).then_some((&self.r#ref, &self.range, self.plain_http));
        serde_json::json!([self.kind, self.url, wanted]).to_string()
    }
}
