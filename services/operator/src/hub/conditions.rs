//! The conditions that a hub's Deployments decide.

use windrose_api::Service;
use windrose_api::operator::PROGRESSING;
use windrose_install::hub::Part;

use super::Pass;
use crate::health::{Replicas, Trouble, trouble};

impl Pass<'_> {
    pub(super) fn report(&mut self) {
        let mut rolling: Vec<_> = self.hub.parts().into_iter().map(Part::name).collect();
        rolling.retain(|name| !Replicas::on(&self.sites.home, name).is_some_and(|replicas| replicas.are_settled));
        match rolling.join(", ").as_str() {
            "" => self.record.say(
                PROGRESSING,
                false,
                "ClusterManagerUpToDate",
                "Every Deployment is up to date",
            ),
            names => {
                let message = format!("These Deployments are rolling out: {names}");
                self.record.say(PROGRESSING, true, "ClusterManagerDeploymentRolling", message);
            }
        }
        self.report_on("Registration", &[Service::Registration, Service::Webhook]);
        self.report_on("Placement", &[Service::Placement]);
    }

    fn report_on(&mut self, area: &str, services: &[Service]) {
        let names: Vec<_> = services.iter().map(|&service| Part::Service(service).name()).collect();
        let (is_degraded, reason, message) = match trouble(&self.sites.home, &names) {
            Some(Trouble::Missing(message)) => (true, format!("Get{area}DeploymentFailed"), message),
            Some(Trouble::Unavailable(message)) => (true, format!("Unavailable{area}Pod"), message),
            None => (false, format!("{area}Functional"), "Every pod is available".to_owned()),
        };
        self.record.say(&format!("Hub{area}Degraded"), is_degraded, &reason, message);
    }
}
