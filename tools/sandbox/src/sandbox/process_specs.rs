//! The command line of each component of the hub.

use anyhow::Result;
use windrose_api::HubService;
use windrose_install::operator::{IMAGE, InstallKind};

use super::{ReplicaSlot, SCALABLE, SYSTEM_NAMESPACE, Sandbox, SandboxComponent, with_tls};
use crate::ProcessSpec;

impl Sandbox {
    pub(super) async fn prepare_replica(&self, slot: &ReplicaSlot) -> Result<ProcessSpec> {
        let mut spec = (self.group.windrose(&slot.name, &self.binary, ["serve", slot.component.name()])?)
            .flag("--listen", slot.address.to_string());
        if let Some(kubeconfig) = &slot.kubeconfig {
            spec = spec.flag("--kubeconfig", kubeconfig).flag("--namespace", SYSTEM_NAMESPACE);
        }
        let spec = if slot.component == SandboxComponent::Broker { spec } else { with_tls(spec, &self.tls) };
        let spec = match (slot.component, &self.brokers, &self.agents_proxy) {
            (SandboxComponent::Gateway, ..) => self.configure_gateway(spec),
            (SandboxComponent::Operator, ..) => self.configure_operator(spec).await?,
            (SandboxComponent::Broker, Some(brokers), _) => brokers.configure_broker(spec, &slot.name)?,
            (SandboxComponent::Service(HubService::Registration), Some(brokers), _) => {
                brokers.configure_signer(spec)
            }
            (SandboxComponent::Service(HubService::Registration), None, Some(proxy)) => {
                spec.flag("--hub-url", format!("https://{}", proxy.address()))
            }
            (SandboxComponent::Service(HubService::Fanout), ..) => {
                spec.flag("--work-driver", self.work_driver.lock().name())
            }
            _ => spec,
        };
        Ok(self.jaeger.collect_from(spec))
    }

    fn configure_gateway(&self, spec: ProcessSpec) -> ProcessSpec {
        let backends = SCALABLE.into_iter().flat_map(|service| self.slots_of(service.into()));
        backends.fold(spec.flag("--backend-ca-file", &self.tls.ca_file), |spec, slot| {
            spec.flag("--backend", format!("{}=https://{}", slot.component.name(), slot.address))
        })
    }

    /// Gives the hub the operator's CRD and account, too.
    async fn configure_operator(&self, spec: ProcessSpec) -> Result<ProcessSpec> {
        let kind = InstallKind::Agent;
        let credentials = self.hub.install_identity(&kind.identity()).await?;
        self.hub.install_crds(&[kind.crd()]).await?;
        Ok((spec.flag("--installs", kind.short_name()).flag("--image", IMAGE))
            .flag("--kubeconfig", credentials.kubeconfig())
            .flag("--namespace", kind.operator_name()))
    }
}
