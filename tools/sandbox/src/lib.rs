//! A whole fleet on loopback, for the demo and the tests.
//!
//! A [`ProcessGroup`] owns processes, ports and files, and leaves none behind. In it, tests start what they
//! need: a [`ControlPlane`], a [`Jaeger`], any [`Process`]. A [`Sandbox`] is all of them put together.
//!
//! Nothing here is tied to the runtime that started it, so tests may share one in a static.

mod background;
mod control_plane;
mod credentials;
pub mod detach;
mod etcd;
mod guard;
mod home;
mod http;
mod jaeger;
mod metrics;
mod port;
mod process;
mod process_group;
mod proxy;
mod sandbox;
mod signal;
mod simulation;
mod store;
mod tools;
mod usage;
mod wait;

pub use control_plane::{ControlPlane, Controllers};
pub use credentials::{Credentials, ServingCertificate};
pub use home::{DownOutcome, down};
pub use jaeger::Jaeger;
pub use process::{Process, ProcessSpec};
pub use process_group::ProcessGroup;
pub use proxy::{TcpProxy, Traffic};
pub use sandbox::{
    Brokers, MAX_CLUSTERS, MAX_REPLICAS, Options, ReplicaStatus, SYSTEM_NAMESPACE, Sandbox, StartupStep,
    WORK_DRIVERS, gateway_backends, is_stateless, scale, shell_word,
};
pub use signal::interrupted;
pub use store::{EtcdClient, EtcdWatch, EtcdWrite, ObjectSizes};
pub use tools::Tool;
pub use usage::Usage;
