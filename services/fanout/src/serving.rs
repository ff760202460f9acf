//! A revision, made ready for the clusters that should run it.

use std::sync::Arc;

use serde_json::json;
use serde_json::value::RawValue;
use windrose_api::work::{Fault, Grant};
use windrose_controller::Key;
use windrose_render::{Facts, Fit, Fitting, Revision, Tailor, UNBOUND};

use crate::team::Grants;

/// Clusters by name, with their facts.
pub(crate) type Clusters = Vec<(Arc<str>, Arc<Facts>)>;

#[derive(Debug)]
pub(crate) struct Serving {
    pub id: Arc<str>,
    pub revision: Arc<Revision>,
    /// `None` for a uniform revision, whose template is copied as text and never parsed.
    tailored: Option<(Arc<Tailor>, Fitting)>,
    /// `None` unless it runs as a team.
    grants: Option<Grants>,
}

impl Serving {
    /// With many clusters that differ this takes seconds. `earlier` spares the renders that it has made.
    pub(crate) fn new(
        set: &Key,
        (id, revision): (Arc<str>, Arc<Revision>),
        clusters: &Clusters,
        earlier: Option<&Self>,
    ) -> Result<Self, String> {
        if revision.is_uniform() {
            return Ok(Self { id, revision, tailored: None, grants: None });
        }
        let none = Fitting::default();
        let (tailor, earlier) = match earlier.filter(|it| it.id == id).and_then(|it| it.tailored.as_ref()) {
            Some((tailor, fitting)) => (tailor.clone(), fitting),
            None => {
                let tailor = Tailor::new(&revision);
                (Arc::new(tailor.map_err(|Fault { field, problem }| format!("{field}: {problem}"))?), &none)
            }
        };
        let fitting = tailor.fit(&set.to_string(), clusters, earlier);
        Ok(Self { id, revision, tailored: Some((tailor, fitting)), grants: None })
    }

    /// As [`Serving::new`], on a thread where it holds up no watch and no lease.
    pub(crate) async fn prepare(
        set: &Key,
        source: (Arc<str>, Arc<Revision>),
        clusters: Clusters,
        grants: Option<Grants>,
        earlier: Option<Arc<Self>>,
    ) -> Result<Arc<Self>, String> {
        let set = set.clone();
        let is_quick = source.1.is_uniform();
        let make =
            move || Ok(Arc::new(Self { grants, ..Self::new(&set, source, &clusters, earlier.as_deref())? }));
        if is_quick {
            make()
        } else {
            tokio::task::spawn_blocking(make).await.map_err(|it| it.to_string())?
        }
    }

    /// Whether it must be made anew when the clusters' facts or the bindings change.
    pub(crate) fn follows_facts(&self) -> bool {
        self.tailored.is_some() || self.grants.is_some()
    }

    /// The hash of the cluster's spec without its grant, or why it can have none.
    pub(crate) fn content(&self, cluster: &str) -> Result<&str, &str> {
        self.grant(cluster)?;
        Ok(self.fit(cluster)?.map_or(&self.id, |fit| &fit.content))
    }

    /// `None` for a uniform revision.
    pub(crate) fn fit(&self, cluster: &str) -> Result<Option<&Arc<Fit>>, &str> {
        self.tailored.as_ref().map(|(_, fitting)| fitting.of(cluster)).transpose()
    }

    /// `None` unless it runs as a team.
    pub(crate) fn grant(&self, cluster: &str) -> Result<Option<&Arc<Grant>>, &str> {
        let Some(grants) = &self.grants else { return Ok(None) };
        grants.get(cluster).ok_or(UNBOUND)?.as_ref().map(Some).map_err(|why| *why)
    }

    /// The spec of the cluster's work.
    pub(crate) fn spec(&self, cluster: &str) -> Result<Arc<RawValue>, String> {
        let grant = self.grant(cluster)?;
        let mut spec = match &self.tailored {
            Some((tailor, fitting)) => tailor.render(&fitting.of(cluster)?.inputs)?,
            None if grant.is_none() => return Ok(self.revision.template.clone()),
            None => serde_json::from_str(self.revision.template.get()).map_err(|error| error.to_string())?,
        };
        if let Some(grant) = grant {
            spec["executor"]["grant"] = json!(grant);
        }
        serde_json::value::to_raw_value(&spec).map(Arc::from).map_err(|error| error.to_string())
    }
}
