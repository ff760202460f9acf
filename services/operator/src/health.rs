//! Reads the status of Deployments. No I/O.

use k8s_openapi::api::apps::v1::Deployment;
use kube::ResourceExt;

use crate::target::InstallTarget;

/// The replicas of one Deployment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DeploymentReplicas {
    pub desired: i32,
    pub available: i32,
    /// Whether every replica is ready and has the latest spec.
    pub is_rolled_out: bool,
}

impl DeploymentReplicas {
    pub(crate) fn of(deployment: &Deployment) -> Self {
        let desired = deployment.spec.as_ref().and_then(|spec| spec.replicas).unwrap_or(1);
        let status = deployment.status.clone().unwrap_or_default();
        let counts = [status.replicas, status.updated_replicas, status.ready_replicas];
        Self {
            desired,
            available: status.available_replicas.unwrap_or(0),
            is_rolled_out: status.observed_generation >= deployment.metadata.generation
                && counts.iter().all(|count| count.unwrap_or(0) == desired),
        }
    }

    pub(crate) fn find(target: &InstallTarget, name: &str) -> Option<Self> {
        target
            .objects_of::<Deployment>()
            .find(|deployment| deployment.name_any() == name)
            .as_ref()
            .map(Self::of)
    }
}

/// Why a Deployment is not available, with a message for a condition.
pub(crate) enum DeploymentProblem {
    Missing(String),
    Unavailable(String),
}

/// The problem of the first of these Deployments that does not have all its replicas available.
pub(crate) fn first_problem(target: &InstallTarget, names: &[String]) -> Option<DeploymentProblem> {
    names.iter().find_map(|name| match DeploymentReplicas::find(target, name) {
        None => Some(DeploymentProblem::Missing(format!("The Deployment {name} does not exist"))),
        Some(DeploymentReplicas { desired, available, .. }) => (available < desired).then(|| {
            DeploymentProblem::Unavailable(format!(
                "The Deployment {name} has {available} of {desired} pods available"
            ))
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
            let replicas = DeploymentReplicas::of(&serde_json::from_value(deployment.clone()).unwrap());
            assert_eq!(replicas.is_rolled_out, settled, "{deployment}");
        }
    }
}
