//! The flags of `windrose deploy` that have the hub fetch and render an app.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use windrose_app_files::helm_set;
use windrose_proto::v1::deploy_helm_values::From;
use windrose_proto::v1::deploy_source::Location;
use windrose_proto::v1::{DeployHelmValues, DeploySource, ManifestFile};

use super::strategy::proto_duration;
use crate::files::SourceFile;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Source")]
pub(super) struct SourceFlags {
    /// Have the hub roll out each new commit of this repository, in place of files
    #[arg(long, value_name = "URL", conflicts_with_all = ["chart", "oci"])]
    git: Option<String>,
    /// A Helm chart: oci://HOST/PATH, a name in --repo, or a local folder or archive
    #[arg(long, value_name = "CHART", conflicts_with = "oci")]
    chart: Option<String>,
    /// The Helm repository that has the chart
    #[arg(long, value_name = "URL", requires = "chart")]
    repo: Option<String>,
    /// An artifact with manifests or a Kustomization: oci://HOST/PATH, with any :TAG or @DIGEST
    #[arg(long, value_name = "URL")]
    oci: Option<String>,
    /// The branch, the tag or the whole hash of a commit. Without it: as before, or the default branch
    #[arg(long = "ref", value_name = "NAME")]
    r#ref: Option<String>,
    /// A version, or a range such as ~1.4 to follow. Without it: as before, or for a chart the highest one now
    #[arg(long, value_name = "RANGE", conflicts_with = "ref")]
    version: Option<String>,
    /// The folder of manifests, the Kustomization or the chart. Without it: as before, or the top
    #[arg(long, value_name = "PATH")]
    path: Option<String>,
    /// The Secret in the app's hub namespace that has the credentials. Without it: as before for the same URL
    #[arg(long, value_name = "NAME")]
    source_secret: Option<String>,
    /// The registry has no TLS
    #[arg(long)]
    plain_http: bool,
    /// How often to look for a new version. Without it: as before, or every minute
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    interval: Option<Duration>,
    /// The Secret whose key `token` lets the gateway's /webhooks/NAMESPACE/NAME ask for a fetch
    #[arg(long, value_name = "NAME")]
    webhook_secret: Option<String>,
    /// Require a signature by this SSH, GPG or cosign key, from now on. May be given several times
    #[arg(long = "public-key", value_name = "FILE")]
    public_keys: Vec<PathBuf>,

    /// A local values file. What looks like a credential in it is stored encrypted. May be given several times
    #[arg(long = "values", value_name = "FILE", help_heading = HELM_HEADING)]
    values_files: Vec<PathBuf>,
    /// A local values file for the clusters with these labels, such as env=prod:prod.yaml
    #[arg(long, value_name = "LABELS:FILE", help_heading = HELM_HEADING)]
    values_for: Vec<String>,
    /// A values file in the source, from the chart's folder
    #[arg(long, value_name = "PATH", help_heading = HELM_HEADING)]
    values_path: Vec<String>,
    /// A ConfigMap in the app's hub namespace with a values file, by default as values.yaml
    #[arg(long, value_name = "NAME[:KEY]", help_heading = HELM_HEADING)]
    values_configmap: Vec<String>,
    /// The same for a Secret
    #[arg(long, value_name = "NAME[:KEY]", help_heading = HELM_HEADING)]
    values_secret: Vec<String>,
    /// Set values as `helm --set` does, from now on
    #[arg(long, value_name = "PATH=VALUE", help_heading = HELM_HEADING)]
    set: Vec<String>,
    /// The same, with each value as a string
    #[arg(long, value_name = "PATH=VALUE", help_heading = HELM_HEADING)]
    set_string: Vec<String>,
    /// Set one value to a key of a Secret in the app's hub namespace
    #[arg(long, value_name = "PATH=NAME:KEY", help_heading = HELM_HEADING)]
    set_secret: Vec<String>,
    /// Without it: as before, or the app's name
    #[arg(long, value_name = "NAME", help_heading = HELM_HEADING)]
    release_name: Option<String>,
    /// The APIs that the clusters have beside those of Kubernetes, for a chart that asks
    #[arg(long, value_name = "GROUP/VERSION,...", value_delimiter = ',', help_heading = HELM_HEADING)]
    api_versions: Vec<String>,
}

const HELM_HEADING: &str = "Helm (each flag replaces only what the same flag has given before)";

impl SourceFlags {
    /// `None` if no flag is given. `local_chart` is one that `-f` names.
    pub(super) fn to_proto(&self, local_chart: Option<&Path>) -> Result<Option<DeploySource>> {
        let [r#ref, version, path, secret_name, webhook_secret_name, release_name] = [
            &self.r#ref,
            &self.version,
            &self.path,
            &self.source_secret,
            &self.webhook_secret,
            &self.release_name,
        ]
        .map(|flag| flag.clone().unwrap_or_default());
        let (location, chart) = self.location(local_chart)?;
        let message = DeploySource {
            location,
            chart,
            r#ref,
            version,
            path,
            secret_name,
            plain_http: self.plain_http,
            interval: proto_duration(self.interval)?,
            webhook_secret_name,
            public_keys: self.public_keys.iter().map(|path| read_public_key(path)).collect::<Result<_>>()?,
            helm_values: self.helm_values()?,
            release_name,
            api_versions: self.api_versions.clone(),
        };
        Ok((message != DeploySource::default()).then_some(message))
    }

    /// With the chart's name, for a Helm repository.
    fn location(&self, local_chart: Option<&Path>) -> Result<(Option<Location>, String)> {
        let upload = |path| {
            windrose_source::package_chart(path).map(Location::ChartArchive).map_err(|why| anyhow!(why))
        };
        let given = self.git.clone().map(Location::GitUrl).or(self.oci.clone().map(Location::OciUrl));
        let location = match (local_chart, self.chart.as_deref(), self.repo.as_deref()) {
            (None, None, _) => given,
            (Some(path), None, _) if given.is_none() => Some(upload(path)?),
            (Some(_), ..) => bail!("give -f, --git, --chart or --oci, and only one of them"),
            (None, Some(name), Some(registry)) if registry.starts_with("oci://") => {
                Some(Location::OciUrl(format!("{}/{name}", registry.trim_end_matches('/'))))
            }
            (None, Some(name), Some(url)) => {
                return Ok((Some(Location::HelmRepositoryUrl(url.to_owned())), name.to_owned()));
            }
            (None, Some(url), None) if url.starts_with("oci://") => Some(Location::OciUrl(url.to_owned())),
            (None, Some(path), None) if Path::new(path).exists() => Some(upload(Path::new(path))?),
            (None, Some(_), None) => {
                bail!(
                    "--chart is no oci:// URL and no local chart; for one in a Helm repository, give --chart NAME --repo URL"
                )
            }
        };
        Ok((location, String::new()))
    }

    fn helm_values(&self) -> Result<Vec<DeployHelmValues>> {
        let values = |from| DeployHelmValues { from: Some(from), ..DeployHelmValues::default() };
        let file = |path: &Path| {
            let SourceFile { name, text, .. } = SourceFile::read(path)?;
            anyhow::Ok(values(From::File(ManifestFile { name, content: text })))
        };
        let mut all = Vec::new();
        all.extend(self.values_path.iter().cloned().map(From::SourceFile).map(values));
        all.extend(self.values_configmap.iter().cloned().map(From::ConfigMap).map(values));
        all.extend(self.values_secret.iter().cloned().map(From::Secret).map(values));
        for path in &self.values_files {
            all.push(file(path)?);
        }
        for (flags, as_string) in [(&self.set, false), (&self.set_string, true)] {
            for flag in flags {
                let assignments =
                    helm_set::assignments(flag).map_err(|problem| anyhow!("--set: {problem}"))?;
                all.extend(assignments.into_iter().map(|(path, text)| DeployHelmValues {
                    path: path.to_owned(),
                    as_string,
                    ..values(From::Text(text.to_owned()))
                }));
            }
        }
        for flag in &self.set_secret {
            let parts = flag.split_once('=').filter(|(_, key)| key.contains(':'));
            let (path, key) =
                parts.context("write --set-secret PATH=NAME:KEY, such as auth.password=db:password")?;
            all.push(DeployHelmValues { path: path.to_owned(), ..values(From::Secret(key.to_owned())) });
        }
        for flag in &self.values_for {
            let parts = flag.split_once(':').filter(|(selector, _)| !selector.is_empty());
            let (selector, path) =
                parts.context("write --values-for LABELS:FILE, such as env=prod:prod.yaml")?;
            all.push(DeployHelmValues { selector: selector.to_owned(), ..file(Path::new(path))? });
        }
        Ok(all)
    }
}

fn read_public_key(path: &Path) -> Result<String> {
    let SourceFile { name, text, .. } = SourceFile::read(path)?;
    ensure!(!text.contains("PRIVATE KEY"), "{name} is a private key; give the public one");
    ensure!(!text.trim().is_empty(), "{name} is empty");
    Ok(text.replace('\r', ""))
}
