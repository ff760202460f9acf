//! The conditions that an agent's Deployments decide.

use windrose_api::operator::AVAILABLE;
use windrose_install::agent::Half;

use super::Pass;
use crate::health::{Replicas, Trouble, trouble};

impl Pass<'_> {
    pub(super) fn report(&mut self) {
        let unavailable = self.deployments(|_| true).into_iter().find_map(|name| {
            match Replicas::on(&self.sites.home, &name) {
                None => Some(("GetDeploymentFailed", format!("The Deployment {name} does not exist"))),
                Some(replicas) if replicas.available == 0 => {
                    Some(("NoAvailablePods", format!("The Deployment {name} has no pod available")))
                }
                Some(_) => None,
            }
        });
        match unavailable {
            Some((reason, message)) => self.record.say(AVAILABLE, false, reason, message),
            None => {
                self.record.say(
                    AVAILABLE,
                    true,
                    "KlusterletAvailable",
                    "Each half of the agent has a pod up",
                );
            }
        }
        self.report_on("RegistrationDesiredDegraded", Half::registers);
        self.report_on("WorkDesiredDegraded", Half::works);
    }

    fn report_on(&mut self, r#type: &str, selects: fn(Half) -> bool) {
        match trouble(&self.sites.home, &self.deployments(selects)) {
            Some(Trouble::Missing(message)) => self.record.say(r#type, true, "GetDeploymentFailed", message),
            Some(Trouble::Unavailable(message)) => self.record.say(r#type, true, "UnavailablePods", message),
            None => self.record.say(r#type, false, "DeploymentsFunctional", "Every pod is available"),
        }
    }

    fn deployments(&self, selects: fn(Half) -> bool) -> Vec<String> {
        self.agent
            .halves()
            .iter()
            .filter(|&&component| selects(component))
            .map(|&component| self.agent.deployment_name(component))
            .collect()
    }
}
