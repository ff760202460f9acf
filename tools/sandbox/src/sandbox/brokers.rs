//! What stands between the hub and the agents that do not use its API: the broker, and perhaps Mosquitto.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use jiff::{SignedDuration, Timestamp};
use serde_json::json;
use windrose_api::HubService;
use windrose_api::cluster::BOOTSTRAP_ACCOUNT;
use windrose_api::work::WorkDriver;
use windrose_certs::{CertificateAuthority, PrivateKey, Subject};

use super::{SYSTEM_NAMESPACE, Sandbox, with_tls};
use crate::credentials::{client_ca_pem, write_private};
use crate::{Process, ProcessGroup, ProcessSpec, ServingCertificate, TcpProxy, Tool};

const CERTIFICATE_LIFETIME: SignedDuration = SignedDuration::from_hours(365 * 24);
/// Mosquitto's name for the hub, which no cluster can have.
const MQTT_HUB_USER: &str = "windrose:hub";
const MQTT_ACL: &str = "pattern read sources/mwrsctrl/clusters/%u/sourceevents
pattern read sources/mwrsctrl/sourcebroadcast
pattern write sources/mwrsctrl/clusters/%u/agentevents
pattern write clusters/%u/agentbroadcast";

/// The work drivers that a sandbox can run. It has no external gRPC server.
pub const WORK_DRIVERS: [WorkDriver; 3] = [WorkDriver::Kube, WorkDriver::Broker, WorkDriver::Mqtt];

/// The broker's replicas as agents find them: one address, and the certificates on both sides.
pub struct Brokers {
    load_balancer: TcpProxy,
    serving: ServingCertificate,
    signer: CertificateAuthority,
    signer_file: PathBuf,
    signer_key_file: PathBuf,
    mosquitto: Option<(SocketAddr, Process)>,
    group: ProcessGroup,
}

impl Brokers {
    pub(super) async fn start(
        group: &ProcessGroup,
        replicas: Vec<SocketAddr>,
        driver: WorkDriver,
    ) -> Result<Self> {
        let (certificate, key) = client_ca_pem("the broker")?;
        let mut brokers = Self {
            load_balancer: TcpProxy::across(group, replicas)?,
            serving: group.issue_certificate("broker")?,
            signer: CertificateAuthority::parse(certificate.as_bytes(), key.as_bytes())?,
            signer_file: private_file(group, "broker-signer.crt", certificate)?,
            signer_key_file: private_file(group, "broker-signer.key", key)?,
            mosquitto: None,
            group: group.clone(),
        };
        if driver == WorkDriver::Mqtt {
            let address = group.reserve_address()?;
            brokers.mosquitto = Some((address, brokers.start_mosquitto(address).await?));
        }
        Ok(brokers)
    }

    /// What agents dial. Like a Service, it gives each connection to any replica that takes it.
    pub fn load_balancer(&self) -> &TcpProxy {
        &self.load_balancer
    }

    /// The PEM file of the CA that signed the broker's certificate.
    pub fn ca_file(&self) -> &Path {
        &self.serving.ca_file
    }

    /// A client certificate that the broker trusts, and its key, as PEM.
    pub fn issue_client_certificate(&self, subject: &Subject) -> Result<(String, String)> {
        let key = PrivateKey::generate()?;
        let now = Timestamp::now();
        let request = key.request(subject, &[])?;
        Ok((self.signer.issue_for(request.as_bytes(), &[], now, CERTIFICATE_LIFETIME)?, key.to_pem()))
    }

    /// Mosquitto's process, under [`WorkDriver::Mqtt`].
    pub fn mosquitto(&self) -> Option<&Process> {
        self.mosquitto.as_ref().map(|(_, process)| process)
    }

    pub(super) fn configure_broker(&self, spec: ProcessSpec, name: &str) -> Result<ProcessSpec> {
        let spec = with_tls(spec, &self.serving).flag("--client-ca-file", &self.signer_file);
        let Some(config) = self.mqtt_config(name, MQTT_HUB_USER)? else { return Ok(spec) };
        Ok(spec
            .flag("--work-driver", "mqtt")
            .flag("--work-driver-config", config)
            .flag("--cloudevents-client-id", name))
    }

    pub(super) fn configure_signer(&self, spec: ProcessSpec) -> ProcessSpec {
        spec.flag("--enabled-registration-drivers", "csr,grpc")
            .flag("--grpc-ca-file", &self.signer_file)
            .flag("--grpc-key-file", &self.signer_key_file)
    }

    /// The name in a client's certificate is its user, and a cluster's user has only its own topics.
    async fn start_mosquitto(&self, address: SocketAddr) -> Result<Process> {
        let rules = format!("{MQTT_ACL}\nuser {MQTT_HUB_USER}\ntopic readwrite #\n");
        let files = [
            ("certfile", &self.serving.cert_file),
            ("keyfile", &self.serving.key_file),
            ("cafile", &self.signer_file),
            ("acl_file", &private_file(&self.group, "mosquitto.acl", rules)?),
        ];
        let files = files.map(|(key, path)| format!("{key} {}\n", path.display())).concat();
        // Started by root, Mosquitto would otherwise turn into a user who cannot read the key.
        let settings = format!(
            "listener {} 127.0.0.1\n{files}require_certificate true\nuse_identity_as_username true\n\
             set_tcp_nodelay true\nuser root\n",
            address.port()
        );
        let spec = self.group.program("mosquitto", Tool::Mosquitto.find().await?);
        let spec = spec.flag("-c", private_file(&self.group, "mosquitto.conf", settings)?);
        spec.listening_on(address).start().await
    }

    /// The file with which the process `name` reaches Mosquitto as `user`, if Mosquitto runs.
    fn mqtt_config(&self, name: &str, user: &str) -> Result<Option<PathBuf>> {
        let Some((address, _)) = &self.mosquitto else { return Ok(None) };
        let (certificate, key) =
            self.issue_client_certificate(&Subject { user: user.to_owned(), ..Subject::default() })?;
        let config = json!({
            "brokerHost": address,
            "caFile": self.serving.ca_file,
            "clientCertFile": private_file(&self.group, &format!("{name}-mqtt.crt"), certificate)?,
            "clientKeyFile": private_file(&self.group, &format!("{name}-mqtt.key"), key)?,
            "topics": {
                "sourceEvents": "sources/mwrsctrl/clusters/+/sourceevents",
                "agentEvents": "sources/mwrsctrl/clusters/+/agentevents",
                "sourceBroadcast": "sources/+/sourcebroadcast",
                "agentBroadcast": "clusters/+/agentbroadcast",
            },
        });
        private_file(&self.group, &format!("{name}-mqtt.json"), config.to_string()).map(Some)
    }
}

impl Sandbox {
    /// `None` unless the sandbox was started with a broker.
    pub fn brokers(&self) -> Option<&Brokers> {
        self.brokers.as_ref()
    }

    /// Restarts the replicas of `fanout` that run, one by one, under another driver. The agents stay as they
    /// are, so it must be [`WorkDriver::Kube`] or the one whose works they get.
    pub async fn set_work_driver(&self, driver: WorkDriver) -> Result<()> {
        let direct = self
            .brokers()
            .map(|brokers| brokers.mosquitto().map_or(WorkDriver::Broker, |_| WorkDriver::Mqtt));
        if driver != WorkDriver::Kube && Some(driver) != direct {
            bail!("this sandbox's agents would get no works under the driver {}", driver.name());
        }
        *self.work_driver.lock() = driver;
        for slot in self.slots_of(HubService::Fanout) {
            let Some(process) = slot.process.get() else { continue };
            process.set_flag("--work-driver", driver.name());
            if process.exit_status().is_none() {
                process.stop().await?;
                process.restart().await?;
            }
        }
        self.wait_for_gateway_discovery(HubService::Fanout).await
    }

    /// Has the agent of `cluster` join through the broker.
    pub(super) async fn configure_broker_join(
        &self,
        agent: ProcessSpec,
        cluster: &str,
    ) -> Result<ProcessSpec> {
        let brokers = self.brokers().context("the sandbox runs no broker")?;
        let bootstrap = self.hub.service_account(SYSTEM_NAMESPACE, BOOTSTRAP_ACCOUNT).await?;
        let config = json!({"url": brokers.load_balancer.address(), "caFile": brokers.ca_file(), "token": bootstrap.token()});
        let config = private_file(&self.group, &format!("{cluster}-bootstrap.json"), config.to_string())?;
        // This kubeconfig tells the agent's add-ons where the hub's API is. The agent has no use for the credentials.
        let kubeconfig = fs::read_to_string(bootstrap.kubeconfig())?.replace(bootstrap.token(), "none");
        let kubeconfig = private_file(&self.group, &format!("{cluster}-hub-address.kubeconfig"), kubeconfig)?;
        let agent = agent
            .flag("--registration-auth", "grpc")
            .flag("--grpc-bootstrap-config", config)
            .flag("--bootstrap-kubeconfig", kubeconfig);
        Ok(match brokers.mqtt_config(&format!("{cluster}-agent"), cluster)? {
            Some(file) => {
                agent.flag("--workload-source-driver", "mqtt").flag("--workload-source-config", file)
            }
            None => agent,
        })
    }
}

fn private_file(group: &ProcessGroup, name: &str, content: String) -> Result<PathBuf> {
    let path = group.scratch().join(name);
    write_private(&path, content).map(|()| path)
}
