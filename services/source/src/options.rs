//! The flags of `windrose serve source`.

use std::path::PathBuf;

use ipnet::IpNet;

#[derive(Clone, Debug, clap::Args)]
#[group(skip)]
pub struct Options {
    /// Networks that sources may be in, beside the public internet. Only these can be reached by plain HTTP
    #[arg(long = "allowed-networks", value_name = "CIDR,...", value_delimiter = ',')]
    pub(crate) allowed_networks: Vec<IpNet>,
    /// The program kustomize. git, ssh, ssh-keygen and gpg are found in PATH
    #[arg(long, value_name = "FILE", default_value = "/usr/local/bin/kustomize")]
    pub(crate) kustomize: PathBuf,
    /// The program helm
    #[arg(long, value_name = "FILE", default_value = "/usr/local/bin/helm")]
    pub(crate) helm: PathBuf,
}
