//! `grpc.health.v1`: the empty name is the gateway itself, and a service serves while a replica does.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, future, stream};
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse, health_server};
use windrose_grpc_server::{ResponseStream, RpcResult, VERSION_HEADER};

use crate::backend::Backends;

/// How often a health watch polls the replicas' last known health.
const WATCH_INTERVAL: Duration = Duration::from_millis(500);

/// The gateway's implementation of `grpc.health.v1.Health`.
#[derive(Clone)]
pub(crate) struct GatewayHealth {
    pub backends: Arc<Backends>,
    pub shutdown: CancellationToken,
}

impl GatewayHealth {
    fn status(&self, service: &str) -> ServingStatus {
        match self.backends.by_grpc_service(service) {
            None if !service.is_empty() => ServingStatus::ServiceUnknown,
            Some(backend) if backend.serving_replicas().is_empty() => ServingStatus::NotServing,
            _ => ServingStatus::Serving,
        }
    }
}

#[tonic::async_trait]
impl health_server::Health for GatewayHealth {
    async fn check(&self, request: Request<HealthCheckRequest>) -> RpcResult<HealthCheckResponse> {
        let service = &request.get_ref().service;
        let mut response = match self.status(service) {
            ServingStatus::ServiceUnknown => Err(Status::not_found(format!("there is no service {service}"))),
            status => Ok(Response::new(HealthCheckResponse { status: status.into() })),
        }?;
        let replicas = self
            .backends
            .by_grpc_service(service)
            .map(|backend| backend.serving_replicas())
            .unwrap_or_default();
        if let Some(version) = replicas.iter().find_map(|replica| replica.version()) {
            response.metadata_mut().insert(VERSION_HEADER, version);
        }
        Ok(response)
    }

    type WatchStream = ResponseStream<HealthCheckResponse>;

    async fn watch(&self, request: Request<HealthCheckRequest>) -> RpcResult<Self::WatchStream> {
        let start = (self.clone(), request.into_inner().service, Duration::ZERO);
        let statuses = stream::unfold(start, async |(health, service, wait)| {
            health.shutdown.run_until_cancelled(tokio::time::sleep(wait)).await?;
            Some((health.status(&service), (health, service, WATCH_INTERVAL)))
        });
        let mut last = None;
        let changes = (statuses.chain(stream::iter([ServingStatus::NotServing])))
            .filter(move |&status| future::ready(last.replace(status) != Some(status)));
        Ok(Response::new(changes.map(|status| Ok(HealthCheckResponse { status: status.into() })).boxed()))
    }
}
