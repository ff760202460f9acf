//! `windrose deploy --diff` and `--print`, which change no rollout.

use anyhow::{Context, Result};
use serde_json::Value;
use windrose_api::work::Source;
use windrose_proto::v1::DiffRolloutRequest;
use windrose_proto::v1::diff_rollout_request::Rollout;

use super::{Deploy, print_warnings, send};
use crate::client::rpc_error;
use crate::diff_output::{DiffOptions, DiffReport};
use crate::output;
use crate::rollout::selection_of;

impl Deploy {
    /// A dry run gives the placement, the placement service says what that would select, and the diff assumes it.
    pub(super) async fn print_diff(&self, namespace: &str, app: &str) -> Result<()> {
        let request = self.request(namespace)?;
        let client = self.scope.connect().await?;
        let dry_run = send(&client, request.clone()).await.with_context(|| app.to_owned())?;
        print_warnings(app, &dry_run);
        let placement =
            dry_run.documents.into_iter().next().context("the hub is too old to preview an app")?;
        let selection =
            selection_of(&client, namespace, &self.name, placement).await.with_context(|| app.to_owned())?;
        let request = DiffRolloutRequest {
            namespace: namespace.to_owned(),
            rollout: Some(Rollout::App(request)),
            placements: vec![selection],
        };
        let diff = client
            .rollouts()
            .diff_rollout(request)
            .await
            .map_err(rpc_error)
            .with_context(|| app.to_owned())?;
        let printing = DiffOptions { output: self.output, exit_code: self.exit_code };
        printing.print(&[DiffReport::of_rollout(app, &diff.into_inner(), false)])
    }

    pub(super) async fn print_resources(&self, namespace: &str, app: &str) -> Result<()> {
        let mut request = self.request(namespace)?;
        let client = self.scope.connect().await?;
        // A hub that does not know `store_bundle_only` would deploy the app, so a dry run finds out first.
        let stores = !std::mem::replace(&mut request.validate_only, true);
        let response = send(&client, request.clone()).await.with_context(|| app.to_owned())?;
        print_warnings(app, &response);
        let documents =
            response.documents.iter().map(|json| json.parse()).collect::<Result<Vec<Value>, _>>()?;
        let rollout = documents.last().context("the hub is too old to print an app")?;
        let source: Option<Source> = serde_json::from_value(rollout["spec"]["source"].clone())?;
        let of_objects = rollout["spec"]["manifestWorkTemplate"]["bundle"]["name"].as_str();
        let of_source =
            source.iter().flat_map(Source::bundle_names).map(|name| ("chart or credentials", name));
        let bundles: Vec<_> = of_objects.map(|name| ("objects", name)).into_iter().chain(of_source).collect();
        if stores && !bundles.is_empty() {
            request.validate_only = false;
            send(&client, request).await.with_context(|| app.to_owned())?;
        }
        for (contents, bundle) in bundles {
            let state = if stores { "is stored on the hub" } else { "is not stored by a dry run" };
            output::note(format!("The app's {contents} are in the bundle {bundle}, which {state}."));
        }
        output::yaml(&documents)
    }
}
