//! The three ways by which works reach an agent, and the servers that two of them need.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair};
use windrose_sandbox::{Process, ProcessGroup, ProcessSpec, SYSTEM_NAMESPACE, ServingCertificate, Tool};

use crate::support::BINARY;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Driver {
    Kube,
    Grpc,
    Mqtt,
}

impl Driver {
    pub(crate) const ALL: [Self; 3] = [Self::Kube, Self::Grpc, Self::Mqtt];

    pub(crate) fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

/// Makes one test for each [`Driver`] from each listed function. A function that is not listed is dead code.
macro_rules! under_each_driver {
    ($($test:ident),+ $(,)?) => {
        under_each_driver!(@ kube, Kube, $($test)+);
        under_each_driver!(@ grpc, Grpc, $($test)+);
        under_each_driver!(@ mqtt, Mqtt, $($test)+);
    };
    (@ $module:ident, $driver:ident, $($test:ident)+) => {
        mod $module {
            $(
                #[tokio::test]
                async fn $test() {
                    super::$test(super::Driver::$driver).await;
                }
            )+
        }
    };
}
pub(crate) use under_each_driver;

/// Starts gRPC and MQTT brokers, and writes their certificates and their clients' config files.
pub(crate) struct Brokers {
    process_group: ProcessGroup,
    pub(crate) serving: ServingCertificate,
    /// The certificate and key of the CA that signs agents' certificates.
    pub(crate) signer: [PathBuf; 2],
}

impl Brokers {
    pub(crate) fn new(process_group: &ProcessGroup) -> Result<Self> {
        let key = KeyPair::generate()?;
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let signer =
            ["crt", "key"].map(|extension| process_group.scratch().join(format!("grpc-signer.{extension}")));
        std::fs::write(&signer[0], params.self_signed(&key)?.pem())?;
        std::fs::write(&signer[1], key.serialize_pem())?;
        Ok(Self {
            process_group: process_group.clone(),
            serving: process_group.issue_certificate("brokers")?,
            signer,
        })
    }

    /// A replica of `windrose serve broker`.
    pub(crate) fn replica(&self, address: SocketAddr, kubeconfig: &Path) -> ProcessSpec {
        let process_spec =
            self.process_group.windrose(&format!("broker-{}", address.port()), BINARY, ["serve", "broker"]);
        (process_spec.unwrap().flag("--kubeconfig", kubeconfig).flag("--listen", address.to_string()))
            .flag("--namespace", SYSTEM_NAMESPACE)
            .flag("--tls-cert-file", &self.serving.cert_file)
            .flag("--tls-private-key-file", &self.serving.key_file)
            .flag("--client-ca-file", &self.signer[0])
    }

    /// Starts a Mosquitto that speaks TLS only, accepts any user name, and has the manual's access rules.
    pub(crate) async fn mosquitto(&self, address: SocketAddr) -> Result<Process> {
        self.mosquitto_with(address, "allow_anonymous true").await
    }

    /// Like [`Self::mosquitto`], with `admission` as the setting that decides who may connect.
    pub(crate) async fn mosquitto_with(&self, address: SocketAddr, admission: &str) -> Result<Process> {
        let name = format!("mosquitto-{}", address.port());
        let ServingCertificate { cert_file, key_file, .. } = &self.serving;
        let manual = include_str!("../../docs/delivery.md");
        let rules = self.file(manual[manual.find("pattern read").unwrap()..].split("```").next().unwrap());
        // Started by root, Mosquitto would switch to a user who cannot read the key.
        let settings = format!(
            "listener {} 127.0.0.1\ncertfile {}\nkeyfile {}\nacl_file {}\n\
             {admission}\nset_tcp_nodelay true\nuser root\n",
            address.port(),
            cert_file.display(),
            key_file.display(),
            rules.display(),
        );
        let process_spec = self.process_group.program(&name, Tool::Mosquitto.find().await?);
        process_spec.flag("-c", self.file(&settings)).listening_on(address).start().await
    }

    pub(crate) fn grpc_config(&self, address: SocketAddr, token: &str) -> PathBuf {
        self.file(&format!("url: {address}\ncaFile: {}\ntoken: {token}\n", self.serving.ca_file.display()))
    }

    /// The user is `hub`, or a cluster.
    pub(crate) fn mqtt_config(&self, address: SocketAddr, user: &str) -> PathBuf {
        let topics = "topics:
  sourceEvents: sources/mwrsctrl/clusters/+/sourceevents
  agentEvents: sources/mwrsctrl/clusters/+/agentevents
  sourceBroadcast: sources/+/sourcebroadcast
  agentBroadcast: clusters/+/agentbroadcast";
        let ca_file = self.serving.ca_file.display();
        self.file(&format!("brokerHost: {address}\ncaFile: {ca_file}\nusername: {user}\n{topics}\n"))
    }

    pub(crate) fn file(&self, content: &str) -> PathBuf {
        let path = self.process_group.scratch().join(format!("{:x}.conf", fastrand::u64(..)));
        std::fs::write(&path, content).unwrap();
        path
    }
}
