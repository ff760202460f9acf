//! The command line of each part of the hub.

use anyhow::Result;
use windrose_api::Service;
use windrose_install::operator::{IMAGE, Side};

use super::{Part, SCALABLE, SYSTEM_NAMESPACE, Sandbox, Slot, with_tls};
use crate::Launch;

impl Sandbox {
    pub(super) async fn prepare_replica(&self, slot: &Slot) -> Result<Launch> {
        let mut launch = (self.lab.windrose(&slot.name, &self.binary, ["serve", slot.part.name()])?)
            .flag("--listen", slot.address.to_string());
        if let Some(kubeconfig) = &slot.kubeconfig {
            launch = launch.flag("--kubeconfig", kubeconfig).flag("--namespace", SYSTEM_NAMESPACE);
        }
        let launch = if slot.part == Part::Broker { launch } else { with_tls(launch, &self.tls) };
        let launch = match (slot.part, &self.brokers, &self.agents_link) {
            (Part::Gateway, ..) => self.as_gateway(launch),
            (Part::Operator, ..) => self.as_operator(launch).await?,
            (Part::Broker, Some(brokers), _) => brokers.as_broker(launch, &slot.name)?,
            (Part::Service(Service::Registration), Some(brokers), _) => brokers.as_signer(launch),
            (Part::Service(Service::Registration), None, Some(link)) => {
                launch.flag("--hub-url", format!("https://{}", link.address()))
            }
            (Part::Service(Service::Fanout), ..) => {
                launch.flag("--work-driver", self.work_driver.lock().name())
            }
            _ => launch,
        };
        Ok(self.jaeger.collect_from(launch))
    }

    fn as_gateway(&self, launch: Launch) -> Launch {
        let backends = SCALABLE.into_iter().flat_map(|service| self.slots_of(service.into()));
        backends.fold(launch.flag("--backend-ca-file", &self.tls.ca_file), |launch, slot| {
            launch.flag("--backend", format!("{}=https://{}", slot.part.name(), slot.address))
        })
    }

    /// Gives the hub the operator's CRD and account, too.
    async fn as_operator(&self, launch: Launch) -> Result<Launch> {
        let side = Side::Agent;
        let credentials = self.hub.admit(&side.identity()).await?;
        self.hub.install_crds(&[side.crd()]).await?;
        Ok((launch.flag("--installs", side.word()).flag("--image", IMAGE))
            .flag("--kubeconfig", credentials.kubeconfig())
            .flag("--namespace", side.name()))
    }
}
