//! Renders a chart with the real `helm`.

mod carry_over;
mod chart;
mod generated;
mod ignore;
mod masking;
mod probe;
mod usage;
mod values;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use serde_json::json;
use windrose_api::work::HelmSettings;
use windrose_app_files::{AppFile, AppFiles};

use self::carry_over::carry_over;
pub use self::chart::package;
pub(crate) use self::chart::{Chart, Dependency};
pub(crate) use self::generated::{CredentialId, CredentialValues, Generated, credentials_in, mark_secrets};
pub(crate) use self::values::{ChartValues, ValuesLayer, dimensions_of};
use crate::folder::{blocking, without_folder};
use crate::process::Program;
use crate::render::ObjectSettings;

const TIMEOUT: Duration = Duration::from_secs(60);

/// One release of a chart.
pub(crate) struct HelmRelease<'a> {
    pub program: &'a Path,
    pub chart: &'a Chart,
    pub settings: &'a HelmSettings,
    pub name: &'a str,
    pub objects: &'a ObjectSettings,
}

/// What one input has been rendered to.
pub(crate) struct RenderedChart {
    pub files: AppFiles,
    pub generated: Vec<Generated>,
}

/// The values and the version of Kubernetes for one run of `helm`.
#[derive(Clone)]
pub(crate) struct HelmInput {
    pub values: ChartValues,
    pub kubernetes_version: Option<String>,
}

impl HelmRelease<'_> {
    /// A credential that the chart generates gets the text that it has in `running`, as it would from `lookup` in a real
    /// release. Setting the chart's own value for it comes first, since all that is derived from it then follows.
    pub(crate) async fn render(
        &self,
        input: &HelmInput,
        running: &CredentialValues,
    ) -> Result<RenderedChart, String> {
        let mut files = self.template(input).await?;
        if !self.chart.usage.generates {
            return Ok(RenderedChart { files, generated: Vec::new() });
        }
        let mut again = self.template(input).await?.contents;
        let texts = credentials_in(&files.contents);
        let random = generated::differences(&texts, &credentials_in(&again));
        let paths = probe::find_values(self, input, &random).await?;
        let mut pinned = input.clone();
        for (id, path) in &paths {
            pinned.values.pin(path, running.get(id).unwrap_or(&texts[id]));
        }
        if !paths.is_empty() {
            files = self.template(&pinned).await?;
            again = match paths.len() < random.len() {
                true => self.template(&pinned).await?.contents,
                false => files.contents.clone(),
            };
        }
        let generated = Generated::list(carry_over(&mut files.contents, again, running), paths);
        let texts = credentials_in(&files.contents);
        let mut secrets = pinned.values.secrets;
        secrets.extend(
            generated
                .iter()
                .filter_map(|Generated { id, .. }| String::from_utf8(texts.get(id)?.clone()).ok()),
        );
        files.contents.secret_texts = masking::outside_secrets(&secrets, &files.contents);
        Ok(RenderedChart { files, generated })
    }

    /// All that the outcome depends on, apart from chance.
    pub(crate) fn describe(&self, HelmInput { values, kubernetes_version }: &HelmInput) -> String {
        let HelmSettings { api_versions, skip_schema_validation, .. } = self.settings;
        let release =
            json!([self.chart.hash(), self.name, self.objects, api_versions, skip_schema_validation]);
        json!([release, values.merged, values.secrets, values.integer_flags(), kubernetes_version])
            .to_string()
    }

    /// Like [`Self::template`], with each of these values set to its text.
    async fn template_with(
        &self,
        input: &HelmInput,
        texts: &BTreeMap<&str, String>,
    ) -> Result<AppFiles, String> {
        let mut input = input.clone();
        for (path, text) in texts {
            input.values.pin(path, text.as_bytes());
        }
        self.template(&input).await
    }

    async fn template(
        &self,
        HelmInput { values, kubernetes_version }: &HelmInput,
    ) -> Result<AppFiles, String> {
        let secrets = values.secrets.clone();
        let folder = self.chart.folder();
        let mut helm = Program::new("helm", self.program, TIMEOUT);
        // Secret values are in no argument and no file.
        let command = helm.command.args(["template", "--include-crds", "--values=-"]).current_dir(folder);
        command.args(values.integer_flags());
        command.arg(format!("--namespace={}", self.objects.namespace));
        command.args(kubernetes_version.iter().map(|version| format!("--kube-version={version}")));
        command.arg(format!(
            "--api-versions={}",
            self.chart.usage.api_versions(&self.settings.api_versions).join(",")
        ));
        command.args(self.settings.skip_schema_validation.then_some("--skip-schema-validation"));
        // Helm's own folders, with its plugins, are then where nothing can be read.
        command.args(["--", self.name]).arg(folder).env("HOME", "/nonexistent");
        let printed = helm.run_confined(folder, values.merged.to_string().as_bytes()).await;
        let printed = printed.map_err(|failure| explain(&without_folder(&failure.message, folder)));
        let objects = self.objects.clone();
        blocking(move || {
            let read =
                printed.and_then(|printed| objects.read(&by_template(&String::from_utf8_lossy(&printed))));
            let mut files = read.map_err(|problem| masking::masked(&problem, &secrets))?;
            files.warnings.iter_mut().for_each(|warning| *warning = masking::masked(warning, &secrets));
            files.contents.secret_texts = masking::outside_secrets(&secrets, &files.contents);
            Ok(files)
        })
        .await
    }
}

/// Splits what `helm template` has printed. A line in an error then counts from the start of one object.
fn by_template(printed: &str) -> Vec<AppFile> {
    let printed = format!("\n{printed}");
    let documents = printed.split("\n---\n# Source: ").filter_map(|document| document.split_once('\n'));
    documents
        .map(|(template, yaml)| AppFile {
            name: format!("the output of {template}"),
            content: format!("{yaml}\n"),
        })
        .collect()
}

fn explain(message: &str) -> String {
    let explained =
        message.replace("Error: ", "").replace(" Use --debug flag to render out invalid YAML", "");
    match message.contains("socket: permission denied") {
        true => {
            explained
                + "; rendering has no network, so a schema that refers to a URL needs helm.skipSchemaValidation"
        }
        false => explained,
    }
}
