//! Gathers what rendering a chart needs: its files, its dependencies and its values.

use std::time::Duration;

use super::deliver::Attempt;
use super::{PollError, SourceController};
use crate::fetch::{FetchError, Files, Location};
use crate::folder::blocking;
use crate::helm::{Chart, Dependency, ValuesLayer};
use crate::render::SourceFolder;

const DEPENDENCY_RETRY: Duration = Duration::from_millis(50);

pub(super) struct GatheredChart {
    pub chart: Chart,
    pub layers: Vec<ValuesLayer>,
}

impl SourceController {
    pub(super) async fn gather_chart(
        &self,
        attempt: &mut Attempt<'_>,
        files: &Files,
        folder: &SourceFolder,
    ) -> Result<GatheredChart, PollError> {
        let root = files.folder().await?;
        let path = root.path().join(&folder.path);
        let layers = self.values_layers(attempt, root.path(), &path).await?;
        let is_packaged = matches!(files, Files::Unpacked(_));
        let mut chart = blocking(move || Chart::copy(root.path(), &path, is_packaged)).await?;
        for dependency in std::mem::take(&mut chart.missing) {
            let unpacked = self.fetch_dependency(attempt, &dependency).await?.folder().await?;
            chart =
                blocking(move || chart.add_dependency(&dependency, unpacked.path()).map(|()| chart)).await?;
        }
        Ok(GatheredChart { chart, layers })
    }

    /// Waits for a repository that is busy, since all that has been gathered would be lost.
    async fn fetch_dependency(
        &self,
        attempt: &mut Attempt<'_>,
        dependency: &Dependency,
    ) -> Result<Files, PollError> {
        let location = Location::of_dependency(&dependency.repository, &dependency.name, &dependency.version);
        let mut repositories = attempt.source.helm.iter().flat_map(|helm| &helm.repositories);
        let own = repositories
            .find(|given| given.url.trim_end_matches('/') == dependency.repository.trim_end_matches('/'));
        let credentials = match own {
            Some(given) => self.credentials(attempt.key, Some(&given.secret_name)).await?,
            None => attempt.credentials.passed_on(&attempt.location.url, &location.url),
        };
        loop {
            let poll = &mut attempt.dependencies;
            match async { self.repositories.locate(&location, &credentials, poll).await?.files(&[]).await }
                .await
            {
                Ok(files) => return Ok(files),
                Err(FetchError::Busy) => tokio::time::sleep(DEPENDENCY_RETRY).await,
                Err(FetchError::Failed(why)) => {
                    return Err(PollError::Fetch(format!("the dependency {}: {why}", dependency.name)));
                }
            }
        }
    }
}
