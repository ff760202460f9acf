//! A revision, made ready for the clusters that should run it.

use std::sync::Arc;

use serde_json::value::RawValue;
use windrose_api::work::Fault;
use windrose_controller::Key;
use windrose_tailor::{Facts, Fit, Fitting, Revision, Tailor};

/// Clusters by name, with their facts.
pub(crate) type Clusters = Vec<(Arc<str>, Arc<Facts>)>;

#[derive(Debug)]
pub(crate) struct Serving {
    pub id: Arc<str>,
    pub revision: Arc<Revision>,
    /// `None` for a uniform revision, whose template is copied as text and never parsed.
    tailored: Option<(Arc<Tailor>, Fitting)>,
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
            return Ok(Self { id, revision, tailored: None });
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
        Ok(Self { id, revision, tailored: Some((tailor, fitting)) })
    }

    /// As [`Serving::new`], on a thread where it holds up no watch and no lease.
    pub(crate) async fn prepare(
        set: &Key,
        source: (Arc<str>, Arc<Revision>),
        clusters: Clusters,
        earlier: Option<Arc<Self>>,
    ) -> Result<Arc<Self>, String> {
        let (set, is_quick) = (set.clone(), source.1.is_uniform());
        let make = move || Self::new(&set, source, &clusters, earlier.as_deref()).map(Arc::new);
        if is_quick {
            make()
        } else {
            tokio::task::spawn_blocking(make).await.map_err(|it| it.to_string())?
        }
    }

    /// The hash of the cluster's spec, or why it can have none.
    pub(crate) fn content(&self, cluster: &str) -> Result<&str, &str> {
        Ok(self.fit(cluster)?.map_or(&self.id, |fit| &fit.content))
    }

    /// `None` for a uniform revision.
    pub(crate) fn fit(&self, cluster: &str) -> Result<Option<&Arc<Fit>>, &str> {
        self.tailored.as_ref().map(|(_, fitting)| fitting.of(cluster)).transpose()
    }

    /// The spec of the cluster's work.
    pub(crate) fn spec(&self, cluster: &str) -> Result<Arc<RawValue>, String> {
        let Some((tailor, fitting)) = &self.tailored else { return Ok(self.revision.template.clone()) };
        let spec = tailor.render(&fitting.of(cluster)?.inputs)?;
        serde_json::value::to_raw_value(&spec).map(Arc::from).map_err(|error| error.to_string())
    }
}
