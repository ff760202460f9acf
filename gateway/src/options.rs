use std::path::PathBuf;
use std::str::FromStr;

use http::Uri;
use rustls::pki_types::ServerName;
use windrose_api::HubService;
use windrose_grpc_server::ListenOptions;

use crate::limits::Limits;
use crate::replica::ReplicaAddress;
use crate::web::Origin;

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
    /// An origin whose pages may call by gRPC-Web, such as https://console.example.com. It may be repeated
    #[arg(long = "allow-origin", value_name = "ORIGIN")]
    pub(crate) origins: Vec<Origin>,
    #[command(flatten)]
    pub(crate) limits: Limits,
}

/// One `--backend NAME=URL` flag: where a service listens.
#[derive(Clone, Debug)]
pub(crate) struct BackendFlag {
    pub service: HubService,
    pub target: ReplicaAddress,
}

impl FromStr for BackendFlag {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, url) = text.split_once('=').ok_or("write it as NAME=URL")?;
        let backends = || HubService::backends().map(|(service, _)| service);
        let service = backends().find(|service| service.name() == name).ok_or_else(|| {
            let names: Vec<_> = backends().map(HubService::name).collect();
            format!("{name} is none of the services {}", names.join(", "))
        })?;
        let origin: Uri = url.parse().map_err(|error| format!("{url} is not a URL: {error}"))?;
        let host = match (origin.scheme_str(), origin.host()) {
            (Some("http" | "https"), _) if origin.path() != "/" => Err(format!("{url} must have no path")),
            (Some("https"), Some(host)) => Ok(host),
            (Some("http"), Some(host)) if windrose_dial::is_loopback(host) => Ok(host),
            (Some("http"), _) => Err(format!("callers' tokens would reach {url} in plain text; use https")),
            _ => Err(format!("{url} must begin with https://, or with http:// on loopback")),
        }?;
        let server_name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned())
            .map_err(|_| format!("{host} is neither a host name nor an address"))?;
        Ok(Self { service, target: ReplicaAddress { origin, server_name } })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use windrose_proto::RpcMethod;

    use super::*;

    #[test]
    fn each_service_in_the_protos_has_a_backend() {
        let defined = RpcMethod::all().filter_map(|method| method.name.split('/').next());
        let routed = HubService::backends().map(|(_, grpc_service)| grpc_service);
        assert_eq!(defined.collect::<BTreeSet<_>>(), routed.collect());
    }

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
