//! A cluster's ManifestWorks and its planned works, as one source. An agent cannot tell them apart.

use std::sync::Arc;

use futures::future::BoxFuture;
use windrose_cloudevents::work::Report;

use crate::planned::PlannedWorks;
use crate::source::{Content, Offer, Source, Stamp, WorkSource};
use crate::works::ManifestWorks;

pub(crate) struct AllWorks {
    pub stored: Arc<ManifestWorks>,
    pub planned: Arc<PlannedWorks>,
}

impl Source for AllWorks {
    fn offers(&self, cluster: &str) -> Vec<Arc<Offer>> {
        [self.stored.offers(cluster), self.planned.offers(cluster)].concat()
    }

    fn stored<'a>(&'a self, cluster: &'a str) -> BoxFuture<'a, anyhow::Result<Vec<Stamp>>> {
        Box::pin(async {
            let (stored, planned) =
                tokio::try_join!(self.stored.stored(cluster), self.planned.stored(cluster))?;
            Ok([stored, planned].concat())
        })
    }

    fn planned(&self) -> Option<&dyn Source> {
        Some(&*self.planned)
    }

    fn claim(&self, cluster: &str, offer: &Offer) {
        match offer.content {
            Content::Planned(_) => {
                tracing::warn!(
                    cluster,
                    work = &*offer.name,
                    "holding back a work: its plan or its revision cannot be read"
                );
            }
            _ => self.stored.claim(cluster, offer),
        }
    }
}

impl WorkSource for AllWorks {
    fn report<'a>(
        &'a self,
        cluster: &'a str,
        report: &'a Report,
        epoch: Option<i64>,
    ) -> BoxFuture<'a, kube::Result<()>> {
        let Some(name) = self.planned.subject_of(cluster, report) else {
            return self.stored.report(cluster, report, epoch);
        };
        Box::pin(async move {
            let kept = self.planned.keep((cluster, &name), report, epoch).await;
            kept.map_err(|it| kube::Error::Service(it.into()))
        })
    }
}
