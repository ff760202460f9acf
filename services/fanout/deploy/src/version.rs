//! What a deploy has the clusters run: the request's files or its source, with its values and its Secrets.

use serde_json::Value;
use tokio::sync::Semaphore;
use tonic::Status;
use windrose_api::work::{SecretRef, Source};
use windrose_app_files::{AppFile, AppFiles, AppObject};
use windrose_grpc_server::errors;
use windrose_hub_cache::BundleStore;
use windrose_proto::v1::{DeployRequest, ManifestFile};

use crate::content::AppContent;
use crate::render::App;
use crate::stored::StoredApp;
use crate::uploads::Uploads;
use crate::{helm, secret_refs, source, values};

/// Limits how many apps are parsed at once. A large app takes a thread for seconds, and many times its size in memory.
static PARSE_PERMITS: Semaphore = Semaphore::const_new(2);

/// The app as a request wants it.
pub(crate) struct AppVersion {
    /// Every object that a cluster gets.
    pub objects: Vec<AppObject>,
    pub content: AppContent,
    pub values: Option<Vec<Value>>,
    pub secret_refs: Vec<SecretRef>,
    pub source: Option<Source>,
    /// The bundles that the source names.
    pub uploads: Uploads,
    pub warnings: Vec<String>,
}

impl AppVersion {
    /// `base` is the `stored` app with the request's settings file. Stores nothing.
    pub(crate) async fn read(
        (request, files): (&DeployRequest, Vec<ManifestFile>),
        app: &App<'_>,
        (stored, base): (&StoredApp, &StoredApp),
        bundles: &BundleStore,
    ) -> Result<Self, Status> {
        let namespace = app.target_namespace(stored);
        let mut uploads = Uploads::default();
        let source = match source::merge(request, !files.is_empty(), base, namespace)? {
            Some(source) => Some(uploads.add_to(source, request, bundles, app.namespace).await?),
            None => None,
        };
        let values = values::merge(request, base.spec().and_then(|spec| spec.cluster_values.clone()))?;
        // A source's objects move only with its next render, which may wait, and they need their Secrets until then.
        let moved_from = stored.target_namespace().filter(|_| source.is_none());
        let secret_refs = secret_refs::merge(request, base.secret_refs().to_vec(), moved_from, namespace)?;
        let (mut objects, content, mut warnings) = if source.is_some() {
            let is_ignored = request.allow_data_loss || request.force_prune;
            let warning = "--allow-data-loss and --force-prune do not apply to what leaves the app with a new version of its source";
            (
                stored.own_objects(),
                AppContent::of_stored(stored),
                Vec::from_iter(is_ignored.then(|| warning.to_owned())),
            )
        } else {
            let is_from_helm = files.iter().any(|file| file.content.contains("---\n# Source: "));
            let AppFiles { objects, contents, mut warnings } =
                read_files(files, namespace.to_owned(), !request.allow_unknown_fields).await?;
            warnings.extend(
                stored
                    .contents()
                    .filter(|_| is_from_helm)
                    .and_then(|old| helm::changed_password(old, &contents)),
            );
            let content = AppContent::new((&objects, contents), stored, bundles, app.namespace).await?;
            (objects, content, warnings)
        };
        if values.as_ref().is_none_or(Vec::is_empty) {
            let declared = stored.spec().and_then(|spec| spec.cluster_values.as_deref()).unwrap_or_default();
            warnings.extend(values::undeclared_placeholder(&content.objects(), declared)?);
        }
        if stored.has_lost_objects() && !content.is_same_version {
            warnings
                .push("the stored version's bundle is lost, so what this prunes cannot be listed".to_owned());
        }
        if !request.allow_data_loss {
            secret_refs::check_ended(stored.secret_refs(), &secret_refs, &objects)?;
        }
        secret_refs::add_targets(&mut objects, &secret_refs);
        Ok(Self { objects, content, values, secret_refs, source, uploads, warnings })
    }
}

async fn read_files(
    files: Vec<ManifestFile>,
    target_namespace: String,
    is_strict: bool,
) -> Result<AppFiles, Status> {
    let permit = PARSE_PERMITS.acquire().await;
    let read = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        let files: Vec<_> =
            files.into_iter().map(|ManifestFile { name, content }| AppFile { name, content }).collect();
        AppFiles::read(&files, &target_namespace, is_strict)
            .map_err(|problem| errors::invalid("files", problem))
    });
    read.await.map_err(|_| Status::internal("parsing the app's files was interrupted"))?
}
