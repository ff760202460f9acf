use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;

use http::Uri;
use rustls::pki_types::ServerName;
use windrose_grpc_server::ListenOptions;
use windrose_proto::v1::{
    addon_service_server, cluster_service_server, operator_service_server, placement_service_server,
    rollout_service_server, status_service_server,
};

use crate::limits::Limits;
use crate::replica::ReplicaAddress;
use crate::web::Origin;

/// Each process behind the gateway, and the gRPC service that it serves.
pub(crate) const SERVICES: [(&str, &str); 6] = [
    ("placement", placement_service_server::SERVICE_NAME),
    ("fanout", rollout_service_server::SERVICE_NAME),
    ("status", status_service_server::SERVICE_NAME),
    ("addon", addon_service_server::SERVICE_NAME),
    ("registration", cluster_service_server::SERVICE_NAME),
    ("operator", operator_service_server::SERVICE_NAME),
];

#[derive(Clone, Debug, clap::Args)]
#[group(id = "gateway")]
pub struct Options {
    #[command(flatten)]
    pub(crate) listen: ListenOptions,
    /// Where a service listens, such as fanout=https://fanout:8443. Give it once for each replica
    #[arg(long = "backend", value_name = "NAME=URL")]
    pub(crate) backends: Vec<BackendFlag>,
    /// The PEM certificates of the CAs that the https backends must be signed by. The file may change
    #[arg(long, value_name = "FILE")]
    pub(crate) backend_ca_file: Option<PathBuf>,
    /// Find the replicas behind each https://SERVICE.NAMESPACE.svc backend in its EndpointSlices
    #[arg(long)]
    pub(crate) discover_replicas: bool,
    /// The cluster that has the EndpointSlices. Without it: the pod's service account, or kubectl's default
    #[arg(long, value_name = "FILE")]
    pub(crate) kubeconfig: Option<PathBuf>,
    /// A site whose pages may call by gRPC-Web, such as https://console.example.com. It may be repeated
    #[arg(long = "allow-origin", value_name = "ORIGIN")]
    pub(crate) origins: Vec<Origin>,
    #[command(flatten)]
    pub(crate) limits: Limits,
}

/// One `--backend NAME=URL` flag: where a service listens.
#[derive(Clone, Debug)]
pub(crate) struct BackendFlag {
    /// The word after `windrose serve`.
    pub name: &'static str,
    pub target: ReplicaAddress,
}

impl FromStr for BackendFlag {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, url) = text.split_once('=').ok_or("write it as NAME=URL")?;
        let (name, _) = SERVICES.into_iter().find(|(known, _)| *known == name).ok_or_else(|| {
            format!("{name} is none of the services {}", SERVICES.map(|(name, _)| name).join(", "))
        })?;
        let origin: Uri = url.parse().map_err(|error| format!("{url} is not a URL: {error}"))?;
        let host = match (origin.scheme_str(), origin.host()) {
            (Some("http" | "https"), _) if origin.path() != "/" => Err(format!("{url} must have no path")),
            (Some("https"), Some(host)) => Ok(host),
            (Some("http"), Some(host)) if is_loopback(host) => Ok(host),
            (Some("http"), _) => Err(format!("callers' tokens would reach {url} in plain text; use https")),
            _ => Err(format!("{url} must begin with https://, or with http:// on loopback")),
        }?;
        let server_name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned())
            .map_err(|_| format!("{host} is neither a host name nor an address"))?;
        Ok(Self { name, target: ReplicaAddress { origin, server_name } })
    }
}

fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_text_is_for_loopback_only() {
        for text in ["fanout=http://127.0.0.1:1", "status=http://[::1]:1", "placement=https://placement:1/"] {
            assert!(text.parse::<BackendFlag>().is_ok(), "{text}");
        }
        for (text, expected) in [
            ("fanout", "NAME=URL"),
            ("fanuot=https://fanout", "none of the services placement, fanout, status"),
            ("fanout=http://fanout:1", "plain text"),
            ("fanout=fanout:1", "must begin with https://"),
            ("fanout=https://fanout/v1", "no path"),
        ] {
            assert!(text.parse::<BackendFlag>().unwrap_err().contains(expected), "{text}");
        }
    }
}
