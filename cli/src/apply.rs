//! `windrose apply`.

use std::path::PathBuf;

use anyhow::{Result, bail};
use tonic_types::StatusExt;
use windrose_api::work::FieldError;
use windrose_proto::v1::ApplyAction;

use crate::client::{GatewayClient, rpc_error};
use crate::files::FileResource;
use crate::output;
use crate::scope::ScopeOptions;

#[derive(Debug, clap::Args)]
pub(crate) struct Apply {
    /// A YAML or JSON file, a folder of them, or - for standard input. May be given several times
    #[arg(short, long = "filename", value_name = "PATH", required = true)]
    files: Vec<PathBuf>,
    /// Read the folders inside a folder too
    #[arg(short = 'R', long)]
    recursive: bool,
    /// Pass on fields of manifests that Kubernetes 1.34 does not have, where they would be refused as misspelt
    #[arg(long)]
    allow_unknown_fields: bool,
    /// Say what would be done, and write nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    scope: ScopeOptions,
}

impl Apply {
    pub(crate) async fn run(self) -> Result<()> {
        let mut resources = self.scope.read(&self.files, self.recursive)?;
        // Changing a config starts a rollout, which must follow the strategy and the pause in the same files.
        resources.sort_by_key(|resource| resource.kind.is_addon_config_or_instance());
        for resource in &resources {
            if let Err(FieldError { field, problem }) =
                windrose_app_files::check_embedded_manifests(&resource.value, !self.allow_unknown_fields)
            {
                bail!("{}: {resource}: {field}: {problem}", resource.origin_of(&field));
            }
        }
        let client = self.scope.connect().await?;
        for resource in resources.iter().filter(|resource| resource.may_be_truncated()) {
            // Whatever was cut, such as a selector or a manifest, would be taken out of the live resource.
            if apply_one(&client, resource, true).await?.0 == action_name(ApplyAction::Updated) {
                bail!(
                    "{}: {resource} exists, and a file that `...` cuts short may not change it",
                    resource.origin
                );
            }
        }
        if !self.dry_run {
            return apply(&client, &resources).await;
        }
        for resource in &resources {
            let (action, _) = apply_one(&client, resource, true).await?;
            output::line(format!("{resource} {action} (dry run)"))?;
        }
        Ok(())
    }
}

/// Checks every resource before it writes the first, so a mistake in one changes nothing.
pub(crate) async fn apply(client: &GatewayClient, resources: &[FileResource]) -> Result<()> {
    for resource in resources.iter().skip(1) {
        apply_one(client, resource, true).await?;
    }
    for resource in resources {
        let (action, trace) = apply_one(client, resource, false).await?;
        output::line(format!(
            "{resource} {action}{}{trace}",
            if trace.is_empty() { "" } else { ", trace " }
        ))?;
    }
    Ok(())
}

async fn apply_one(
    client: &GatewayClient,
    resource: &FileResource,
    validate_only: bool,
) -> Result<(&'static str, String)> {
    let FileResource { kind, value, namespace, .. } = resource;
    match kind.apply(client, value.to_string(), namespace.clone(), validate_only).await {
        Ok((action, trace)) => Ok((action_name(action), trace)),
        Err(status) => {
            let faults =
                status.get_details_bad_request().map(|details| details.field_violations).unwrap_or_default();
            let origin =
                faults.first().map_or(resource.origin.clone(), |fault| resource.origin_of(&fault.field));
            Err(rpc_error(status).context(format!("{origin}: {resource}")))
        }
    }
}

pub(crate) fn action_name(action: ApplyAction) -> &'static str {
    match action {
        ApplyAction::Created => "created",
        ApplyAction::Updated => "updated",
        ApplyAction::Unchanged => "unchanged",
        ApplyAction::Unspecified => "applied",
    }
}
