//! The Klusterlet's conditions that follow from the status of its Deployments.

use windrose_api::operator::AVAILABLE;
use windrose_install::agent::AgentComponent;

use super::AgentReconciler;
use crate::health::{DeploymentProblem, DeploymentReplicas, first_problem};

impl AgentReconciler<'_> {
    pub(super) fn set_deployment_conditions(&mut self) {
        let unavailable = self.deployment_names(|_| true).into_iter().find_map(|name| {
            match DeploymentReplicas::find(&self.targets.local, &name) {
                None => Some(("GetDeploymentFailed", format!("The Deployment {name} does not exist"))),
                Some(replicas) if replicas.available == 0 => {
                    Some(("NoAvailablePods", format!("The Deployment {name} has no pod available")))
                }
                Some(_) => None,
            }
        });
        match unavailable {
            Some((reason, message)) => self.installation.set_condition(AVAILABLE, false, reason, message),
            None => {
                self.installation.set_condition(
                    AVAILABLE,
                    true,
                    "KlusterletAvailable",
                    "Each Deployment of the agent has a pod available",
                );
            }
        }
        self.set_degraded("RegistrationDesiredDegraded", AgentComponent::runs_registration);
        self.set_degraded("WorkDesiredDegraded", AgentComponent::runs_work);
    }

    fn set_degraded(&mut self, r#type: &str, selects: fn(AgentComponent) -> bool) {
        match first_problem(&self.targets.local, &self.deployment_names(selects)) {
            Some(DeploymentProblem::Missing(message)) => {
                self.installation.set_condition(r#type, true, "GetDeploymentFailed", message);
            }
            Some(DeploymentProblem::Unavailable(message)) => {
                self.installation.set_condition(r#type, true, "UnavailablePods", message);
            }
            None => self.installation.set_condition(
                r#type,
                false,
                "DeploymentsFunctional",
                "Every pod is available",
            ),
        }
    }

    fn deployment_names(&self, selects: fn(AgentComponent) -> bool) -> Vec<String> {
        self.agent
            .components()
            .iter()
            .filter(|&&component| selects(component))
            .map(|&component| self.agent.deployment_name(component))
            .collect()
    }
}
