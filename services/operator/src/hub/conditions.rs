//! The ClusterManager's conditions that follow from the status of its Deployments.

use windrose_api::HubService;
use windrose_api::operator::PROGRESSING;

use super::HubReconciler;
use crate::health::{DeploymentProblem, DeploymentReplicas, first_problem};

impl HubReconciler<'_> {
    pub(super) fn set_deployment_conditions(&mut self) {
        let mut rolling: Vec<_> = self.hub.components().into_iter().map(HubService::object_name).collect();
        rolling.retain(|name| {
            !DeploymentReplicas::find(&self.targets.local, name)
                .is_some_and(|replicas| replicas.is_rolled_out)
        });
        match rolling.join(", ").as_str() {
            "" => self.installation.set_condition(
                PROGRESSING,
                false,
                "ClusterManagerUpToDate",
                "Every Deployment is up to date",
            ),
            names => {
                let message = format!("These Deployments are rolling out: {names}");
                self.installation.set_condition(
                    PROGRESSING,
                    true,
                    "ClusterManagerDeploymentRolling",
                    message,
                );
            }
        }
        self.set_degraded("Registration", &[HubService::Registration, HubService::Webhook]);
        self.set_degraded("Placement", &[HubService::Placement]);
    }

    fn set_degraded(&mut self, area: &str, services: &[HubService]) {
        let names: Vec<_> = services.iter().map(|service| service.object_name()).collect();
        let (is_degraded, reason, message) = match first_problem(&self.targets.local, &names) {
            Some(DeploymentProblem::Missing(message)) => {
                (true, format!("Get{area}DeploymentFailed"), message)
            }
            Some(DeploymentProblem::Unavailable(message)) => (true, format!("Unavailable{area}Pod"), message),
            None => (false, format!("{area}Functional"), "Every pod is available".to_owned()),
        };
        self.installation.set_condition(&format!("Hub{area}Degraded"), is_degraded, &reason, message);
    }
}
