//! The broker's flags and its configuration file, with the names that Open Cluster Management gave them.

use std::net::{Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::ArgAction;
use serde::Deserialize;
use windrose_cloudevents::config::{self, duration, text};
use windrose_controller::LeaseOptions;
use windrose_grpc_server::tls::TlsProfile;

use crate::outbound::OutboundOptions;
use crate::tls::TlsSettings;

const SECRETS_DIR: &str = "/var/run/secrets/hub/grpc";

#[derive(Clone, Debug, clap::Args)]
#[group(id = "broker")]
pub struct Options {
    /// The hub's kubeconfig. Without it: the pod's service account, or kubectl's default
    #[arg(long, value_name = "FILE")]
    pub(crate) kubeconfig: Option<PathBuf>,
    /// The hub namespace that Windrose itself runs in. Resources are served in every namespace
    #[arg(long = "namespace", value_name = "NS", env = "POD_NAMESPACE")]
    pub(crate) namespace: Option<String>,
    /// Where agents connect, always with TLS [default: port 8090 of every address]
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
    /// The PEM certificate chain to serve. It is read again when it changes
    #[arg(long, value_name = "FILE", requires = "tls_private_key_file")]
    tls_cert_file: Option<PathBuf>,
    /// The PEM key of that certificate
    #[arg(long, value_name = "FILE", requires = "tls_cert_file")]
    tls_private_key_file: Option<PathBuf>,
    /// The PEM CA bundle that verifies agents' certificates. It is read again when it changes
    #[arg(long, value_name = "FILE")]
    client_ca_file: Option<PathBuf>,
    #[command(flatten)]
    pub profile: TlsProfile,
    /// More settings, in YAML. Flags win, and a file that is missing counts as empty
    #[arg(long, value_name = "FILE")]
    server_config: Option<PathBuf>,
    /// How long a stream may be silent before it gets a heartbeat
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = humantime::parse_duration)]
    broker_heartbeat_interval: Duration,
    /// Send no heartbeats
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, require_equals = true)]
    #[arg(default_value_t = false, default_missing_value = "true")]
    broker_heartbeat_disabled: bool,
    /// Ask the API server even about what RBAC grants. For hubs on which another authorizer can refuse that
    #[arg(long)]
    pub(crate) always_review_access: bool,
    #[command(flatten)]
    pub(crate) outbound: OutboundOptions,
    #[command(flatten)]
    pub(crate) lease: LeaseOptions,
}

/// The file that `--server-config` names.
#[derive(Default, Deserialize)]
#[serde(default)]
struct ServerConfigFile {
    #[serde(deserialize_with = "text")]
    server_bind_port: Option<String>,
    tls_cert_file: Option<PathBuf>,
    tls_key_file: Option<PathBuf>,
    client_ca_file: Option<PathBuf>,
    tls_min_version: Option<String>,
    tls_max_version: Option<String>,
    cipher_suites: Option<String>,
    max_concurrent_streams: Option<u32>,
    max_receive_message_size: Option<usize>,
    max_send_message_size: Option<usize>,
    #[serde(deserialize_with = "duration")]
    connection_timeout: Option<Duration>,
    #[serde(deserialize_with = "duration")]
    max_connection_age: Option<Duration>,
    #[serde(deserialize_with = "duration")]
    server_ping_interval: Option<Duration>,
    #[serde(deserialize_with = "duration")]
    server_ping_timeout: Option<Duration>,
}

/// The listener's settings, merged from the flags, the configuration file and the defaults.
#[derive(Clone, Debug)]
pub(crate) struct ListenerSettings {
    pub listen: SocketAddr,
    pub tls: TlsSettings,
    pub heartbeat: Option<Duration>,
    pub max_streams: u32,
    pub max_received_bytes: usize,
    pub max_sent_bytes: usize,
    pub handshake_timeout: Duration,
    pub max_connection_age: Option<Duration>,
    pub ping_interval: Duration,
    pub ping_timeout: Duration,
}

impl Options {
    /// Whether a flag or a serving certificate shows that agents are meant to connect to this process.
    pub(crate) fn wants_listener(&self, settings: &ListenerSettings) -> bool {
        self.listen.is_some() || self.tls_cert_file.is_some() || settings.tls.certificate.exists()
    }

    pub(crate) fn settings(&self) -> Result<ListenerSettings> {
        self.lease.check()?;
        let file: ServerConfigFile = match self.server_config.as_deref().filter(|path| path.exists()) {
            Some(path) => config::load(path, |_| Ok(()))?,
            None => ServerConfigFile::default(),
        };
        let port = file.server_bind_port.as_deref().unwrap_or("8090");
        let port: u16 = port.parse().with_context(|| format!("server_bind_port {port} is not a port"))?;
        let path = |flag: &Option<PathBuf>, key: Option<PathBuf>, default| {
            flag.clone().or(key).unwrap_or_else(|| Path::new(SECRETS_DIR).join(default))
        };
        let oldest = file.tls_min_version;
        let newest = file.tls_max_version;
        let suites = file.cipher_suites;
        let profile =
            self.profile.or(TlsProfile { min_version: oldest, max_version: newest, cipher_suites: suites });
        profile.check()?;
        let interval = self.broker_heartbeat_interval;
        ensure!(!interval.is_zero(), "--broker-heartbeat-interval must be above 0");
        Ok(ListenerSettings {
            listen: self.listen.unwrap_or((Ipv6Addr::UNSPECIFIED, port).into()),
            tls: TlsSettings {
                certificate: path(&self.tls_cert_file, file.tls_cert_file, "serving-cert/tls.crt"),
                key: path(&self.tls_private_key_file, file.tls_key_file, "serving-cert/tls.key"),
                client_ca: path(&self.client_ca_file, file.client_ca_file, "ca/ca-bundle.crt"),
                profile,
            },
            heartbeat: (!self.broker_heartbeat_disabled).then_some(interval),
            max_streams: file.max_concurrent_streams.filter(|&streams| streams > 0).unwrap_or(200),
            max_received_bytes: file.max_receive_message_size.unwrap_or(4 << 20),
            max_sent_bytes: file.max_send_message_size.unwrap_or(usize::MAX),
            handshake_timeout: file.connection_timeout.unwrap_or(Duration::from_secs(120)),
            max_connection_age: file.max_connection_age,
            ping_interval: file.server_ping_interval.unwrap_or(Duration::from_secs(30)),
            ping_timeout: file.server_ping_timeout.unwrap_or(Duration::from_secs(10)),
        })
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, FromArgMatches};

    use super::*;

    fn settings(file: Option<&str>, flags: &str) -> Result<ListenerSettings> {
        let dir = tempfile::tempdir()?;
        let path = dir.path().join("config.yaml");
        file.map(|text| std::fs::write(&path, text)).transpose()?;
        let line = format!("--server-config={} {flags}", path.display());
        let command = Options::augment_args(clap::Command::new("").no_binary_name(true));
        Options::from_arg_matches(&command.try_get_matches_from(line.split_whitespace())?)?.settings()
    }

    #[test]
    fn flags_win_over_the_file_and_that_over_the_defaults() {
        let defaults = settings(None, "").unwrap();
        assert_eq!((defaults.listen.port(), defaults.heartbeat), (8090, Some(Duration::from_secs(10))));
        assert_eq!(defaults.tls.client_ca, Path::new("/var/run/secrets/hub/grpc/ca/ca-bundle.crt"));

        let file = "server_bind_port: \"9\"\nclient_ca_file: a\ntls_key_file: k\nmax_connection_age: 1h\n\
                    read_buffer_size: 1\ntls_min_version: VersionTLS13";
        let parsed =
            settings(Some(file), "--client-ca-file=b --tls-min-version= --broker-heartbeat-disabled")
                .unwrap();
        assert_eq!(
            (parsed.listen.port(), parsed.heartbeat, parsed.tls.profile.versions().unwrap()),
            (9, None, 3..=3)
        );
        assert_eq!((parsed.tls.client_ca, parsed.tls.key), ("b".into(), "k".into()));
        assert_eq!(parsed.max_connection_age, Some(Duration::from_secs(3600)));
    }

    #[test]
    fn each_key_sets_its_limit() {
        let limits = |settings: ListenerSettings| {
            let times = [settings.handshake_timeout, settings.ping_interval, settings.ping_timeout]
                .map(|duration| duration.as_secs());
            (
                settings.max_streams,
                settings.max_received_bytes,
                settings.max_sent_bytes,
                times,
                settings.tls.profile.versions().unwrap(),
            )
        };
        let defaults = settings(None, "--tls-min-version=").unwrap();
        assert!(defaults.tls.certificate.ends_with("hub/grpc/serving-cert/tls.crt"));
        assert!(
            defaults.tls.key.ends_with("hub/grpc/serving-cert/tls.key")
                && defaults.max_connection_age.is_none()
        );
        assert_eq!(limits(defaults), (200, 4 << 20, usize::MAX, [120, 30, 10], 2..=3));

        let file = "{max_concurrent_streams: 4294967295, max_receive_message_size: 2, \
            max_send_message_size: 3, connection_timeout: 4s, server_ping_interval: 5000000000, \
            server_ping_timeout: 6s, tls_max_version: TLSv1.2, tls_cert_file: c, cipher_suites: TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256, \
            cert_watch_interval: 1s, write_buffer_size: 1, client_min_ping_interval: 5s, \
            permit_ping_without_stream: true}";
        let parsed = settings(Some(file), "").unwrap();
        assert!(
            parsed.tls.profile.cipher_suites.as_deref() == Some("TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256")
                && parsed.tls.certificate == Path::new("c")
        );
        assert_eq!(limits(parsed), (u32::MAX, 2, 3, [4, 5, 6], 2..=2));
    }

    #[test]
    fn a_wrong_setting_is_named() {
        for (file, complaint) in [
            ("server_bind_port: http", "server_bind_port http"),
            ("tls_min_version: TLS13", "TLS13 is not a version"),
            ("tls_max_version: VersionTLS11", "tls_max_version"),
        ] {
            assert!(settings(Some(file), "").unwrap_err().to_string().contains(complaint), "{file}");
        }
    }
}
