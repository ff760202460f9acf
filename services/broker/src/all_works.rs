//! A cluster's ManifestWorks and its planned works, as one source. An agent cannot tell them apart.

use std::sync::Arc;

use futures::future::BoxFuture;
use windrose_cloudevents::work::StatusReport;

use crate::planned::PlannedWorks;
use crate::source::{ObjectVersion, Payload, Source, SourceObject, WorkSource};
use crate::works::ManifestWorkSource;

/// Lists both kinds of work, and routes each report to the source that has its work.
pub(crate) struct AllWorks {
    pub manifest_works: Arc<ManifestWorkSource>,
    pub planned: Arc<PlannedWorks>,
}

impl Source for AllWorks {
    fn list_cached(&self, cluster: &str) -> Vec<Arc<SourceObject>> {
        [self.manifest_works.list_cached(cluster), self.planned.list_cached(cluster)].concat()
    }

    fn list_live<'a>(&'a self, cluster: &'a str) -> BoxFuture<'a, anyhow::Result<Vec<ObjectVersion>>> {
        Box::pin(async {
            let (manifest_works, planned) =
                tokio::try_join!(self.manifest_works.list_live(cluster), self.planned.list_live(cluster))?;
            Ok([manifest_works, planned].concat())
        })
    }

    fn planned(&self) -> Option<&dyn Source> {
        Some(&*self.planned)
    }

    fn prepare(&self, cluster: &str, desired: &SourceObject) {
        match desired.payload {
            Payload::Planned(_) => self.planned.prepare(cluster, desired),
            _ => self.manifest_works.prepare(cluster, desired),
        }
    }
}

impl WorkSource for AllWorks {
    fn report<'a>(
        &'a self,
        cluster: &'a str,
        report: &'a StatusReport,
        epoch: Option<i64>,
    ) -> BoxFuture<'a, kube::Result<()>> {
        let Some(name) = self.planned.work_name_of(cluster, report) else {
            return self.manifest_works.report(cluster, report, epoch);
        };
        Box::pin(async move {
            let stored = self.planned.store_report((cluster, &name), report, epoch).await;
            stored.map_err(|error| kube::Error::Service(error.into()))
        })
    }
}
