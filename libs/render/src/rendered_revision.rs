//! Renders a revision for the clusters that should run it.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::Arc;

use serde_json::value::RawValue;
use windrose_api::work::{FieldError, Grant};

use crate::bundled_works::BundleRenderer;
use crate::sealed_secrets::ClusterSecrets;
use crate::{
    ClusterFacts, OpenBundle, RenderedWork, RenderedWorks, Renderer, Revision, SecretSource, UNBOUND_MESSAGE,
    WorkSecrets,
};

/// By cluster: a team's grant, or why it can have no work there.
pub type Grants = HashMap<Arc<str>, Result<Arc<Grant>, &'static str>>;

/// Clusters by name, with their facts.
pub type ClustersWithFacts = Vec<(Arc<str>, Arc<ClusterFacts>)>;

/// What a revision names, and the hub stores apart from it.
#[derive(Default)]
pub struct RevisionSources {
    /// Its bundle, or those of all its variants.
    pub bundles: Vec<OpenBundle>,
    pub secrets: Option<SecretSource>,
}

/// A revision with what each cluster's work needs: its own inputs and its team's grant.
#[derive(Debug)]
pub struct RenderedRevision {
    pub id: Arc<str>,
    pub revision: Arc<Revision>,
    renderer: WorkRenderer,
    works: RenderedWorks,
    /// `None` unless the revision refers to Secrets.
    secrets: Option<ClusterSecrets>,
    /// `None` unless the revision runs as a team.
    grants: Option<Grants>,
}

/// How a revision's works are made.
#[derive(Clone, Debug)]
enum WorkRenderer {
    /// Every cluster gets the template, which is copied as text and never parsed.
    Template,
    Inline(Arc<Renderer>),
    Bundled(Arc<BundleRenderer>),
}

impl WorkRenderer {
    fn new(revision: &Revision, bundles: Vec<OpenBundle>) -> Result<Self, FieldError> {
        Ok(match revision.bundle() {
            Some(reference) => Self::Bundled(BundleRenderer::new(revision, reference, bundles)?.into()),
            None if revision.is_uniform() => Self::Template,
            None => Self::Inline(Renderer::new(revision)?.into()),
        })
    }

    /// The renderer of the manifests that may differ between clusters.
    fn of_manifests(&self) -> Option<&Renderer> {
        match self {
            Self::Template => None,
            Self::Inline(renderer) => Some(renderer),
            Self::Bundled(renderer) => Some(&renderer.variable_objects),
        }
    }
}

impl RenderedRevision {
    /// Takes seconds for many clusters that differ. Works that `earlier` has rendered are reused.
    ///
    /// A revision that names a bundle needs that bundle among its `sources`, unless `earlier` is of the same revision.
    /// One that refers to Secrets always needs those.
    pub fn new(
        replica_set: &impl Display,
        (id, revision): (Arc<str>, Arc<Revision>),
        sources: RevisionSources,
        clusters: &ClustersWithFacts,
        earlier: Option<&Self>,
    ) -> Result<Self, String> {
        let earlier = earlier.filter(|earlier| earlier.id == id);
        let renderer = match earlier {
            Some(earlier) => earlier.renderer.clone(),
            None => WorkRenderer::new(&revision, sources.bundles)
                .map_err(|FieldError { field, problem }| format!("{field}: {problem}"))?,
        };
        let none = RenderedWorks::default();
        let earlier_works = earlier.map_or(&none, |earlier| &earlier.works);
        let render = |clusters: &ClustersWithFacts| match &renderer {
            WorkRenderer::Template => RenderedWorks::default(),
            WorkRenderer::Inline(renderer) => {
                renderer.render_all(&replica_set.to_string(), clusters, earlier_works)
            }
            WorkRenderer::Bundled(renderer) => {
                renderer.render_all(&replica_set.to_string(), clusters, earlier_works)
            }
        };
        let secrets = match renderer.of_manifests().filter(|_| revision.reads_secrets()) {
            None => None,
            Some(renderer) => {
                let source =
                    sources.secrets.ok_or("the Secrets that the revision refers to were not read")?;
                let earlier = earlier.and_then(|earlier| earlier.secrets.as_ref());
                Some(ClusterSecrets::new(renderer, &source, clusters, earlier))
            }
        };
        let works =
            secrets.as_ref().map_or_else(|| render(clusters), |secrets| secrets.add_to(clusters, render));
        Ok(Self { id, revision, renderer, works, secrets, grants: None })
    }

    /// `None` unless the revision runs as a team.
    #[must_use]
    pub fn with_grants(self, grants: Option<Grants>) -> Self {
        Self { grants, ..self }
    }

    /// Whether the revision must be rendered again when the clusters' facts or the bindings change.
    pub fn depends_on_facts(&self) -> bool {
        !matches!(self.renderer, WorkRenderer::Template) || self.grants.is_some()
    }

    /// The hash of the cluster's spec without its grant, or why no work can be rendered for the cluster.
    pub fn content_hash(&self, cluster: &str) -> Result<&str, &str> {
        self.grant(cluster)?;
        Ok(self.rendered_work(cluster)?.map_or(&self.id, |work| &work.content))
    }

    /// `None` if every cluster gets the template as it is.
    pub fn rendered_work(&self, cluster: &str) -> Result<Option<&Arc<RenderedWork>>, &str> {
        match self.renderer {
            WorkRenderer::Template => Ok(None),
            WorkRenderer::Inline(_) | WorkRenderer::Bundled(_) => self.works.of(cluster).map(Some),
        }
    }

    /// The cluster's referenced Secrets and their encrypted data, if its work has any.
    pub fn secrets(&self, cluster: &str) -> Option<(&WorkSecrets, &Arc<str>)> {
        let data = self.secrets.as_ref()?.data(cluster)?;
        Some((self.works.of(cluster).ok()?.secrets.as_ref()?, data))
    }

    /// The name of the cluster's bundle, if it has one.
    pub fn bundle_name(&self, cluster: &str) -> Option<&str> {
        let WorkRenderer::Bundled(renderer) = &self.renderer else { return None };
        Some(renderer.name(self.works.of(cluster).ok()?))
    }

    /// `None` unless the revision runs as a team.
    pub fn grant(&self, cluster: &str) -> Result<Option<&Arc<Grant>>, &str> {
        let Some(grants) = &self.grants else { return Ok(None) };
        grants.get(cluster).ok_or(UNBOUND_MESSAGE)?.as_ref().map(Some).map_err(|why| *why)
    }

    /// The spec of the cluster's work.
    pub fn spec(&self, cluster: &str) -> Result<Arc<RawValue>, String> {
        let grant = self.grant(cluster)?;
        let mut spec = match &self.renderer {
            WorkRenderer::Inline(renderer) => renderer.render(&self.works.of(cluster)?.inputs)?,
            WorkRenderer::Bundled(renderer) => renderer.spec(&self.revision, self.works.of(cluster)?)?,
            WorkRenderer::Template if grant.is_none() => return Ok(self.revision.template.clone()),
            WorkRenderer::Template => {
                serde_json::from_str(self.revision.template.get()).map_err(|error| error.to_string())?
            }
        };
        if let Some((secrets, data)) = self.secrets(cluster) {
            secrets.write_into(&mut spec, data);
        }
        if let Some(grant) = grant {
            grant.write_into(&mut spec);
        }
        serde_json::value::to_raw_value(&spec).map(Arc::from).map_err(|error| error.to_string())
    }
}
