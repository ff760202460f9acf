//! Renders a chart with the real `helm`.

mod chart;
mod generated;
mod ignore;
mod probe;
mod usage;
mod values;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};
use windrose_api::work::{HelmSettings, mask_texts};
use windrose_app_files::{AppFile, AppFiles, helm_values};

pub use self::chart::package;
pub(crate) use self::chart::{Chart, Dependency};
pub(crate) use self::generated::{CredentialId, CredentialValues, Generated, credentials_in};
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

impl RenderedChart {
    fn new(mut files: AppFiles, generated: Vec<Generated>) -> Self {
        generated::mark_secrets(&mut files.contents, &generated);
        Self { files, generated }
    }
}

impl HelmRelease<'_> {
    /// A credential that the chart generates gets the text that it has in `running`, if one of the chart's values can
    /// set it. That is what `lookup` does for a real release.
    pub(crate) async fn render(
        &self,
        input: &HelmInput,
        running: &CredentialValues,
    ) -> Result<RenderedChart, String> {
        let first = self.template(input).await?;
        if !self.chart.usage.generates {
            return Ok(RenderedChart::new(first, Vec::new()));
        }
        let texts = credentials_in(&first.contents);
        let random = generated::differences(&texts, &credentials_in(&self.template(input).await?.contents));
        let paths = probe::find_values(self, input, &random).await?;
        if paths.is_empty() {
            return Ok(RenderedChart::new(first, Generated::list(random, paths)));
        }
        let mut pinned = input.clone();
        for (id, path) in &paths {
            pinned.values.pin(path, running.get(id).unwrap_or(&texts[id]));
        }
        let files = self.template(&pinned).await?;
        // The others may only have had a pinned one inside them, as a database's URL does.
        let random = match paths.len() < random.len() {
            true => {
                let again = self.template(&pinned).await?;
                generated::differences(&credentials_in(&files.contents), &credentials_in(&again.contents))
            }
            false => Vec::new(),
        };
        Ok(RenderedChart::new(files, Generated::list(random, paths)))
    }

    /// All that the outcome depends on, apart from chance.
    pub(crate) fn describe(&self, input: &HelmInput) -> String {
        let HelmSettings { api_versions, skip_schema_validation, .. } = self.settings;
        let release =
            json!([self.chart.hash(), self.name, self.objects, api_versions, skip_schema_validation]);
        json!([release, input.values.merged, input.values.secret_texts(), input.kubernetes_version])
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
            helm_values::merge(
                &mut input.values.merged,
                helm_values::at_path(path, Value::from(text.as_str())),
            );
        }
        self.template(&input).await
    }

    async fn template(
        &self,
        HelmInput { values, kubernetes_version }: &HelmInput,
    ) -> Result<AppFiles, String> {
        let secret_texts = values.secret_texts();
        let folder = self.chart.folder();
        let mut helm = Program::new("helm", self.program, TIMEOUT);
        // The values may be secret, so they are in no argument and no file.
        let command = helm.command.args(["template", "--include-crds", "--values=-"]).current_dir(folder);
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
            let mut files = read.map_err(|problem| mask_texts(&problem, &secret_texts))?;
            files.warnings.iter_mut().for_each(|warning| *warning = mask_texts(warning, &secret_texts));
            files.contents.secret_texts = values::outside_secrets(secret_texts, &files);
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
