//! What Deployments say of themselves. No I/O.

use k8s_openapi::api::apps::v1::Deployment;
use kube::ResourceExt;

use crate::target::Site;

/// The replicas of one Deployment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Replicas {
    pub desired: i32,
    pub available: i32,
    /// Whether they are all ready, and all of the latest spec.
    pub are_settled: bool,
}

impl Replicas {
    pub(crate) fn of(deployment: &Deployment) -> Self {
        let desired = deployment.spec.as_ref().and_then(|spec| spec.replicas).unwrap_or(1);
        let status = deployment.status.clone().unwrap_or_default();
        let counts = [status.replicas, status.updated_replicas, status.ready_replicas];
        Self {
            desired,
            available: status.available_replicas.unwrap_or(0),
            are_settled: status.observed_generation >= deployment.metadata.generation
                && counts.iter().all(|count| count.unwrap_or(0) == desired),
        }
    }

    pub(crate) fn on(target: &Site, name: &str) -> Option<Self> {
        target.all::<Deployment>().find(|deployment| deployment.name_any() == name).as_ref().map(Self::of)
    }
}

pub(crate) enum Trouble {
    Missing(String),
    Unavailable(String),
}

/// What keeps the first of these Deployments from having all its replicas available.
pub(crate) fn trouble(target: &Site, names: &[String]) -> Option<Trouble> {
    names.iter().find_map(|name| match Replicas::on(target, name) {
        None => Some(Trouble::Missing(format!("The Deployment {name} does not exist"))),
        Some(Replicas { desired, available, .. }) => (available < desired).then(|| {
            Trouble::Unavailable(format!("The Deployment {name} has {available} of {desired} pods available"))
        }),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn ready_pods_of_an_old_spec_are_not_settled() {
        for (observed, all, updated, ready, settled) in [
            (2, 2, 2, 2, true),
            (1, 2, 2, 2, false),
            (2, 3, 1, 2, false),
            (2, 3, 2, 2, false),
            (2, 2, 2, 1, false),
        ] {
            let deployment = json!({
                "metadata": {"generation": 2},
                "spec": {"replicas": 2, "selector": {}, "template": {}},
                "status": {"observedGeneration": observed, "replicas": all,
                           "updatedReplicas": updated, "readyReplicas": ready},
            });
            let replicas = Replicas::of(&serde_json::from_value(deployment.clone()).unwrap());
            assert_eq!(replicas.are_settled, settled, "{deployment}");
        }
    }
}
