//! Renders a revision for the clusters that should run it.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::Arc;

use serde_json::value::RawValue;
use windrose_api::work::{FieldError, Grant};

use crate::{ClusterFacts, RenderedWork, RenderedWorks, Renderer, Revision, UNBOUND_MESSAGE};

/// By cluster: a team's grant, or why it can have no work there.
pub type Grants = HashMap<Arc<str>, Result<Arc<Grant>, &'static str>>;

/// Clusters by name, with their facts.
pub type ClustersWithFacts = Vec<(Arc<str>, Arc<ClusterFacts>)>;

/// A revision with what each cluster's work needs: its own inputs and its team's grant.
#[derive(Debug)]
pub struct RenderedRevision {
    pub id: Arc<str>,
    pub revision: Arc<Revision>,
    /// `None` for a uniform revision, whose template is copied as text and never parsed.
    per_cluster: Option<(Arc<Renderer>, RenderedWorks)>,
    /// `None` unless the revision runs as a team.
    grants: Option<Grants>,
}

impl RenderedRevision {
    /// Takes seconds for many clusters that differ. Works that `earlier` has rendered are reused.
    pub fn new(
        replica_set: &impl Display,
        (id, revision): (Arc<str>, Arc<Revision>),
        clusters: &ClustersWithFacts,
        earlier: Option<&Self>,
    ) -> Result<Self, String> {
        if revision.is_uniform() {
            return Ok(Self { id, revision, per_cluster: None, grants: None });
        }
        let none = RenderedWorks::default();
        let (renderer, earlier) = match earlier
            .filter(|earlier| earlier.id == id)
            .and_then(|earlier| earlier.per_cluster.as_ref())
        {
            Some((renderer, works)) => (renderer.clone(), works),
            None => {
                let renderer = Renderer::new(&revision);
                (
                    Arc::new(
                        renderer.map_err(|FieldError { field, problem }| format!("{field}: {problem}"))?,
                    ),
                    &none,
                )
            }
        };
        let works = renderer.render_all(&replica_set.to_string(), clusters, earlier);
        Ok(Self { id, revision, per_cluster: Some((renderer, works)), grants: None })
    }

    /// `None` unless the revision runs as a team.
    #[must_use]
    pub fn with_grants(self, grants: Option<Grants>) -> Self {
        Self { grants, ..self }
    }

    /// Whether the revision must be rendered again when the clusters' facts or the bindings change.
    pub fn depends_on_facts(&self) -> bool {
        self.per_cluster.is_some() || self.grants.is_some()
    }

    /// The hash of the cluster's spec without its grant, or why no work can be rendered for the cluster.
    pub fn content_hash(&self, cluster: &str) -> Result<&str, &str> {
        self.grant(cluster)?;
        Ok(self.rendered_work(cluster)?.map_or(&self.id, |work| &work.content))
    }

    /// `None` for a uniform revision.
    pub fn rendered_work(&self, cluster: &str) -> Result<Option<&Arc<RenderedWork>>, &str> {
        self.per_cluster.as_ref().map(|(_, works)| works.of(cluster)).transpose()
    }

    /// `None` unless the revision runs as a team.
    pub fn grant(&self, cluster: &str) -> Result<Option<&Arc<Grant>>, &str> {
        let Some(grants) = &self.grants else { return Ok(None) };
        grants.get(cluster).ok_or(UNBOUND_MESSAGE)?.as_ref().map(Some).map_err(|why| *why)
    }

    /// The spec of the cluster's work.
    pub fn spec(&self, cluster: &str) -> Result<Arc<RawValue>, String> {
        let grant = self.grant(cluster)?;
        let mut spec = match &self.per_cluster {
            Some((renderer, works)) => renderer.render(&works.of(cluster)?.inputs)?,
            None if grant.is_none() => return Ok(self.revision.template.clone()),
            None => serde_json::from_str(self.revision.template.get()).map_err(|error| error.to_string())?,
        };
        if let Some(grant) = grant {
            grant.write_into(&mut spec);
        }
        serde_json::value::to_raw_value(&spec).map(Arc::from).map_err(|error| error.to_string())
    }
}
