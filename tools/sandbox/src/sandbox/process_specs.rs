//! The command line of each service of the hub.

use anyhow::Result;
use windrose_api::HubService;
use windrose_install::operator::{IMAGE, InstallKind};

use super::{ReplicaSlot, SYSTEM_NAMESPACE, Sandbox, with_tls};
use crate::{ProcessSpec, Tool};

impl Sandbox {
    pub(super) async fn prepare_replica(&self, slot: &ReplicaSlot) -> Result<ProcessSpec> {
        let mut spec = (self.group.windrose(&slot.name, &self.binary, ["serve", slot.service.name()])?)
            .flag("--listen", slot.address.to_string());
        if let Some(kubeconfig) = &slot.kubeconfig {
            spec = spec.flag("--kubeconfig", kubeconfig).flag("--namespace", SYSTEM_NAMESPACE);
        }
        let spec = if slot.service == HubService::Broker { spec } else { with_tls(spec, &self.tls) };
        let spec = match (slot.service, &self.brokers, &self.agents_proxy) {
            (HubService::Gateway, ..) => self.configure_gateway(spec),
            (HubService::Operator, ..) => self.configure_operator(spec).await?,
            (HubService::Broker, Some(brokers), _) => brokers.configure_broker(spec, &slot.name)?,
            (HubService::Registration, Some(brokers), _) => brokers.configure_signer(spec),
            (HubService::Registration, None, Some(proxy)) => {
                spec.flag("--hub-url", format!("https://{}", proxy.address()))
            }
            (HubService::Fanout, ..) => spec.flag("--work-driver", self.work_driver.lock().name()),
            (HubService::Source, ..) => (spec.flag("--allowed-networks", "127.0.0.1/32"))
                .flag("--kustomize", Tool::Kustomize.find().await?)
                .flag("--helm", Tool::Helm.find().await?)
                .env("TMPDIR", self.group.scratch()),
            _ => spec,
        };
        Ok(self.jaeger.collect_from(spec))
    }

    fn configure_gateway(&self, spec: ProcessSpec) -> ProcessSpec {
        let backends = self.backends().flat_map(|service| self.slots_of(service));
        backends.fold(spec.flag("--backend-ca-file", &self.tls.ca_file), |spec, slot| {
            spec.flag("--backend", format!("{}=https://{}", slot.service.name(), slot.address))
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
