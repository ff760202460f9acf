//! The command line of each component of the hub.

use anyhow::Result;
use windrose_api::Service;
use windrose_install::operator::{IMAGE, Side};

use super::{Part, SCALABLE, SYSTEM_NAMESPACE, Sandbox, Slot, with_tls};
use crate::Launch;

impl Sandbox {
    pub(super) async fn prepare_replica(&self, slot: &Slot) -> Result<Launch> {
        let mut spec = (self.lab.windrose(&slot.name, &self.binary, ["serve", slot.part.name()])?)
            .flag("--listen", slot.address.to_string());
        if let Some(kubeconfig) = &slot.kubeconfig {
            spec = spec.flag("--kubeconfig", kubeconfig).flag("--namespace", SYSTEM_NAMESPACE);
        }
        let spec = if slot.part == Part::Broker { spec } else { with_tls(spec, &self.tls) };
        let spec = match (slot.part, &self.brokers, &self.agents_link) {
            (Part::Gateway, ..) => self.as_gateway(spec),
            (Part::Operator, ..) => self.as_operator(spec).await?,
            (Part::Broker, Some(brokers), _) => brokers.as_broker(spec, &slot.name)?,
            (Part::Service(Service::Registration), Some(brokers), _) => brokers.as_signer(spec),
            (Part::Service(Service::Registration), None, Some(proxy)) => {
                spec.flag("--hub-url", format!("https://{}", proxy.address()))
            }
            (Part::Service(Service::Fanout), ..) => {
                spec.flag("--work-driver", self.work_driver.lock().name())
            }
            _ => spec,
        };
        Ok(self.jaeger.collect_from(spec))
    }

    fn as_gateway(&self, spec: Launch) -> Launch {
        let backends = SCALABLE.into_iter().flat_map(|service| self.slots_of(service.into()));
        backends.fold(spec.flag("--backend-ca-file", &self.tls.ca_file), |spec, slot| {
            spec.flag("--backend", format!("{}=https://{}", slot.part.name(), slot.address))
        })
    }

    /// Gives the hub the operator's CRD and account, too.
    async fn as_operator(&self, spec: Launch) -> Result<Launch> {
        let kind = Side::Agent;
        let credentials = self.hub.admit(&kind.identity()).await?;
        self.hub.install_crds(&[kind.crd()]).await?;
        Ok((spec.flag("--installs", kind.word()).flag("--image", IMAGE))
            .flag("--kubeconfig", credentials.kubeconfig())
            .flag("--namespace", kind.name()))
    }
}
