//! What every hub service starts from.

use std::path::PathBuf;

use futures::future::{LocalBoxFuture, OptionFuture, join3};
use kube::{Client, Config};
use tokio_util::sync::CancellationToken;
use tonic::server::NamedService;
use tonic::service::Routes;
use tonic_health::ServingStatus;
use windrose_controller::{LeaseOptions, PeerLease, Peers, RateLimitOptions, connect_with};
use windrose_telemetry::Readiness;

use crate::{Callers, Handler, ListenOptions, Listener, reflection};

/// The flags that every hub service has.
#[derive(Clone, Debug, clap::Args)]
pub struct ServiceOptions {
    /// The hub's kubeconfig. Without it: the pod's service account, or kubectl's default
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The hub namespace that Windrose itself runs in. Resources are served in every namespace
    #[arg(long, value_name = "NS", env = "POD_NAMESPACE")]
    namespace: Option<String>,
    #[command(flatten)]
    listen: ListenOptions,
    #[command(flatten)]
    rate: RateLimitOptions,
    #[command(flatten)]
    lease: LeaseOptions,
}

/// A hub service's connections: to Kubernetes as itself, to Kubernetes as its callers, and its port.
pub struct ServiceRuntime {
    /// A client with the service's own permissions. For its controller, never for a caller.
    pub client: Client,
    /// The configuration of `client`. Its default namespace is the one that Windrose runs in.
    pub config: Config,
    pub callers: Callers,
    pub readiness: Readiness,
    /// The rate limit of `client`, if any.
    pub rate: RateLimitOptions,
    lease: LeaseOptions,
    peer_lease: Option<PeerLease>,
    listener: Listener,
    shutdown: CancellationToken,
}

impl ServiceRuntime {
    pub async fn new(
        options: ServiceOptions,
        readiness: Readiness,
        shutdown: CancellationToken,
    ) -> anyhow::Result<Self> {
        options.lease.check()?;
        let mut config = windrose_controller::load_config(options.kubeconfig.as_deref()).await?;
        if let Some(namespace) = options.namespace {
            config.default_namespace = namespace;
        }
        Ok(Self {
            callers: Callers::new(config.clone(), readiness.clone(), shutdown.clone())?,
            client: connect_with(config.clone(), options.rate.limit())?,
            config,
            rate: options.rate,
            lease: options.lease,
            peer_lease: None,
            listener: Listener::bind(&options.listen)?,
            readiness,
            shutdown,
        })
    }

    /// Shares reconciles with the other replicas of `service`, once [`ServiceRuntime::run`] has been called and the
    /// process is ready.
    pub fn join_peers(&mut self, service: &'static str) -> anyhow::Result<Peers> {
        // The Lease gets its own connection, so that a renewal waits behind no other request.
        let client = connect_with(self.config.clone(), None)?;
        let address = self.listener.address()?;
        let peer_lease = PeerLease::new(client, service, address, self.lease.clone(), &self.readiness);
        Ok(self.peer_lease.insert(peer_lease).peers())
    }

    /// Serves plain HTTP requests, instead of gRPC, until shutdown.
    pub async fn serve_http(self, service: impl Handler) -> anyhow::Result<()> {
        self.listener.serve(service, &self.shutdown).await
    }

    /// Serves `api`, with health and reflection, and runs `controller` beside it until shutdown.
    ///
    /// At shutdown the controller is dropped at whichever await it has reached, as if the process had been killed.
    pub async fn run<S>(self, api: S, controller: impl Future<Output = ()>) -> anyhow::Result<()>
    where
        S: Handler + NamedService + Sync,
    {
        let routes = reflection(&[S::NAME])?.add_service(api);
        self.run_boxed(S::NAME, routes, Box::pin(controller)).await
    }

    /// Neither generic nor `async`, so that this is compiled once, here, and not in each service.
    fn run_boxed<'a>(
        self,
        api_name: &'static str,
        routes: Routes,
        controller: LocalBoxFuture<'a, ()>,
    ) -> LocalBoxFuture<'a, anyhow::Result<()>> {
        Box::pin(self.serve_routes(api_name, routes, controller))
    }

    async fn serve_routes(
        self,
        api_name: &str,
        routes: Routes,
        controller: LocalBoxFuture<'_, ()>,
    ) -> anyhow::Result<()> {
        let (reporter, health) = tonic_health::server::health_reporter();
        let report = async |status| {
            for name in ["", api_name] {
                reporter.set_service_status(name, status).await;
            }
        };
        report(ServingStatus::NotServing).await;
        let follow_readiness = async {
            loop {
                self.readiness.ready().await;
                report(ServingStatus::Serving).await;
                tracing::info!("ready");
                self.readiness.unready().await;
                report(ServingStatus::NotServing).await;
            }
        };
        let peer_lease = self.peer_lease.as_ref();
        let control = async {
            let renew_lease = OptionFuture::from(peer_lease.map(PeerLease::run));
            self.shutdown.run_until_cancelled(join3(controller, renew_lease, follow_readiness)).await;
            report(ServingStatus::NotServing).await;
            OptionFuture::from(peer_lease.map(PeerLease::release)).await;
            anyhow::Ok(())
        };
        let routes = routes.add_service(health).prepare();
        tokio::try_join!(control, self.listener.serve(routes, &self.shutdown)).map(|_| ())
    }
}
