//! Renders a revision for the clusters that should run it.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::Arc;

use serde_json::value::RawValue;
use windrose_api::work::{FieldError, Grant};

use crate::bundled_works::BundleRenderer;
use crate::{ClusterFacts, OpenBundle, RenderedWork, RenderedWorks, Renderer, Revision, UNBOUND_MESSAGE};

/// By cluster: a team's grant, or why it can have no work there.
pub type Grants = HashMap<Arc<str>, Result<Arc<Grant>, &'static str>>;

/// Clusters by name, with their facts.
pub type ClustersWithFacts = Vec<(Arc<str>, Arc<ClusterFacts>)>;

/// A revision with what each cluster's work needs: its own inputs and its team's grant.
#[derive(Debug)]
pub struct RenderedRevision {
    pub id: Arc<str>,
    pub revision: Arc<Revision>,
    works: Works,
    /// `None` unless the revision runs as a team.
    grants: Option<Grants>,
}

#[derive(Debug)]
enum Works {
    /// Every cluster gets the template, which is copied as text and never parsed.
    Template,
    Inline(Arc<Renderer>, RenderedWorks),
    Bundled(Arc<BundleRenderer>, RenderedWorks),
}

impl RenderedRevision {
    /// Takes seconds for many clusters that differ. Works that `earlier` has rendered are reused.
    ///
    /// A revision that names a bundle needs that `bundle`, unless `earlier` is of the same revision.
    pub fn new(
        replica_set: &impl Display,
        (id, revision): (Arc<str>, Arc<Revision>),
        bundle: Option<OpenBundle>,
        clusters: &ClustersWithFacts,
        earlier: Option<&Self>,
    ) -> Result<Self, String> {
        let invalid = |FieldError { field, problem }| format!("{field}: {problem}");
        let inline = |renderer: Arc<Renderer>, earlier: &RenderedWorks| {
            let works = renderer.render_all(&replica_set.to_string(), clusters, earlier);
            Works::Inline(renderer, works)
        };
        let bundled = |renderer: Arc<BundleRenderer>, earlier: &RenderedWorks| {
            let works = renderer.render_all(&replica_set.to_string(), clusters, earlier);
            Works::Bundled(renderer, works)
        };
        let none = RenderedWorks::default();
        let works = match (earlier.filter(|earlier| earlier.id == id).map(|earlier| &earlier.works), bundle) {
            (Some(Works::Inline(renderer, works)), _) => inline(renderer.clone(), works),
            (Some(Works::Bundled(renderer, works)), _) => bundled(renderer.clone(), works),
            (_, Some(bundle)) => {
                bundled(BundleRenderer::new(&revision, bundle).map_err(invalid)?.into(), &none)
            }
            (_, None) if revision.is_uniform() => Works::Template,
            (_, None) => inline(Renderer::new(&revision).map_err(invalid)?.into(), &none),
        };
        Ok(Self { id, revision, works, grants: None })
    }

    /// `None` unless the revision runs as a team.
    #[must_use]
    pub fn with_grants(self, grants: Option<Grants>) -> Self {
        Self { grants, ..self }
    }

    /// Whether the revision must be rendered again when the clusters' facts or the bindings change.
    pub fn depends_on_facts(&self) -> bool {
        !matches!(self.works, Works::Template) || self.grants.is_some()
    }

    /// The hash of the cluster's spec without its grant, or why no work can be rendered for the cluster.
    pub fn content_hash(&self, cluster: &str) -> Result<&str, &str> {
        self.grant(cluster)?;
        Ok(self.rendered_work(cluster)?.map_or(&self.id, |work| &work.content))
    }

    /// `None` if every cluster gets the template as it is.
    pub fn rendered_work(&self, cluster: &str) -> Result<Option<&Arc<RenderedWork>>, &str> {
        match &self.works {
            Works::Template => Ok(None),
            Works::Inline(_, works) | Works::Bundled(_, works) => works.of(cluster).map(Some),
        }
    }

    /// The name of the revision's bundle, if it has one.
    pub fn bundle_name(&self) -> Option<&str> {
        let Works::Bundled(renderer, _) = &self.works else { return None };
        Some(renderer.name())
    }

    /// `None` unless the revision runs as a team.
    pub fn grant(&self, cluster: &str) -> Result<Option<&Arc<Grant>>, &str> {
        let Some(grants) = &self.grants else { return Ok(None) };
        grants.get(cluster).ok_or(UNBOUND_MESSAGE)?.as_ref().map(Some).map_err(|why| *why)
    }

    /// The spec of the cluster's work.
    pub fn spec(&self, cluster: &str) -> Result<Arc<RawValue>, String> {
        let grant = self.grant(cluster)?;
        let mut spec = match &self.works {
            Works::Inline(renderer, works) => renderer.render(&works.of(cluster)?.inputs)?,
            Works::Bundled(renderer, works) => renderer.spec(&self.revision, works.of(cluster)?)?,
            Works::Template if grant.is_none() => return Ok(self.revision.template.clone()),
            Works::Template => {
                serde_json::from_str(self.revision.template.get()).map_err(|error| error.to_string())?
            }
        };
        if let Some(grant) = grant {
            grant.write_into(&mut spec);
        }
        serde_json::value::to_raw_value(&spec).map(Arc::from).map_err(|error| error.to_string())
    }
}
