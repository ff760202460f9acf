//! What the sandbox needs, in which versions, and what conda-forge calls it.

use std::fmt;
use std::ops::RangeInclusive;

/// Programs that are found and installed together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Package {
    KubernetesServer,
    Kubectl,
    Etcd,
    Jaeger,
    Grpcurl,
    Cosign,
    Registry,
    Helm,
    Kustomize,
    Mosquitto,
    Sshd,
    Prometheus,
    Promtool,
}

impl Package {
    pub(super) const COUNT: usize = Self::Promtool as usize + 1;

    pub(super) fn programs(self) -> &'static [&'static str] {
        match self {
            Self::KubernetesServer => &["kube-apiserver", "kube-controller-manager"],
            Self::Kubectl => &["kubectl"],
            Self::Etcd => &["etcd"],
            Self::Jaeger => &["jaeger-all-in-one"],
            Self::Grpcurl => &["grpcurl"],
            Self::Cosign => &["cosign"],
            Self::Registry => &["docker-registry"],
            Self::Helm => &["helm"],
            Self::Kustomize => &["kustomize"],
            Self::Mosquitto => &["mosquitto"],
            Self::Sshd => &["sshd"],
            Self::Prometheus => &["prometheus"],
            Self::Promtool => &["promtool"],
        }
    }

    /// Where an install keeps the programs.
    pub(super) fn folder(self) -> &'static str {
        if self == Self::Mosquitto { "sbin" } else { "bin" }
    }

    pub(super) fn version_args(self) -> &'static [&'static str] {
        match self {
            Self::KubernetesServer
            | Self::Etcd
            | Self::Grpcurl
            | Self::Registry
            | Self::Prometheus
            | Self::Promtool => &["--version"],
            Self::Mosquitto => &["-h"],
            Self::Sshd => &["-V"],
            Self::Kubectl => &["version", "--client"],
            Self::Jaeger | Self::Cosign | Self::Helm | Self::Kustomize => &["version"],
        }
    }

    pub(super) fn supported_versions(self) -> RangeInclusive<Version> {
        match self {
            // The version that the resource types are built for, and one to either side.
            Self::KubernetesServer | Self::Kubectl => Version(1, 33)..=Version(1, 35),
            Self::Etcd => Version(3, 4)..=Version(3, u32::MAX),
            // Jaeger 2 is another program: see `find_jaeger_2`.
            Self::Jaeger => Version(1, 31)..=Version(1, u32::MAX),
            Self::Grpcurl => Version(1, 8)..=Version(1, u32::MAX),
            Self::Cosign => Version(3, 0)..=Version(3, u32::MAX),
            Self::Registry => Version(2, 7)..=Version(3, u32::MAX),
            Self::Helm => Version(3, 16)..=Version(3, u32::MAX),
            Self::Kustomize => Version(5, 0)..=Version(5, u32::MAX),
            Self::Mosquitto => Version(2, 0)..=Version(2, u32::MAX),
            Self::Sshd => Version(8, 0)..=Version(10, u32::MAX),
            Self::Prometheus | Self::Promtool => Version(2, 34)..=Version(3, u32::MAX),
        }
    }

    /// The Debian package with a program that conda-forge lacks.
    pub(super) fn debian_name(self) -> Option<&'static str> {
        match self {
            Self::Promtool => Some("prometheus"),
            Self::Registry => Some("docker-registry"),
            _ => None,
        }
    }

    pub(super) fn conda_spec(self) -> &'static str {
        match self {
            Self::KubernetesServer => "kubernetes-server=1.34",
            Self::Kubectl => "kubernetes-client=1.34",
            Self::Etcd => "etcd=3",
            Self::Jaeger => "jaeger-all-in-one=1",
            Self::Grpcurl => "grpcurl=1",
            Self::Cosign => "cosign=3",
            Self::Registry => "docker-registry=2",
            Self::Helm => "kubernetes-helm=3",
            Self::Kustomize => "kustomize=5",
            Self::Mosquitto => "mosquitto=2",
            Self::Sshd => "openssh=10",
            Self::Prometheus => "prometheus=2",
            Self::Promtool => "promtool=2",
        }
    }
}

/// Says what to install, as in "kubectl 1.33 to 1.35".
impl fmt::Display for Package {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (oldest, newest) = self.supported_versions().into_inner();
        write!(f, "{} {oldest} to {newest}", self.programs().join(" and "))
    }
}

/// A major and a minor version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version(pub(super) u32, pub(super) u32);

impl Version {
    /// The first `X.Y.Z`, or OpenSSH's `X.YpZ`, in what a program printed.
    pub(super) fn find(text: &str) -> Option<Self> {
        text.split(|c: char| !c.is_ascii_digit() && !".p".contains(c)).find_map(|word| {
            let [major, minor, _patch] = word.split(['.', 'p']).collect::<Vec<_>>()[..] else { return None };
            Some(Self(major.parse().ok()?, minor.parse().ok()?))
        })
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self(major, u32::MAX) => write!(f, "{major}.x"),
            Self(major, minor) => write!(f, "{major}.{minor}"),
        }
    }
}

/// An operating system and a processor, by Rust's names.
#[derive(Clone, Copy)]
pub(super) struct Platform {
    pub(super) os: &'static str,
    pub(super) arch: &'static str,
}

impl Platform {
    pub(super) const CURRENT: Self = Self { os: std::env::consts::OS, arch: std::env::consts::ARCH };
}
