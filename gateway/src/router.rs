//! Routes each call to its backend, or to the gateway's own health and reflection services.

use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use http::{HeaderMap, Request, Response};
use tokio_util::sync::CancellationToken;
use tonic::body::Body;
use tonic::service::Routes;
use tonic::{Code, Status};
use tonic_health::pb::health_server::HealthServer;
use tower::{ServiceExt, service_fn};
use windrose_grpc_server::{Handler, bearer_token, reflection, with_middleware};

use crate::backend::Backends;
use crate::call::BufferedCall;
use crate::health::GatewayHealth;
use crate::limits::{Limiter, Limits};
use crate::web::{Origin, with_grpc_web};
use crate::{relay, webhook};

/// Exempt from the limits: it is cheap, and a load balancer must get a response however busy the gateway is.
const HEALTH_CHECK: &str = "/grpc.health.v1.Health/Check";
/// A health request holds one name. It needs no token, and reserves no memory from the limiter.
const MAX_HEALTH_BYTES: usize = 4 << 10;

pub(crate) struct Router {
    backends: Arc<Backends>,
    /// Health and reflection.
    local_routes: Routes,
    limiter: Limiter,
    shutdown: CancellationToken,
}

impl Router {
    pub(crate) fn new(
        backends: Arc<Backends>,
        limits: Limits,
        shutdown: CancellationToken,
    ) -> anyhow::Result<Self> {
        let health =
            HealthServer::new(GatewayHealth { backends: backends.clone(), shutdown: shutdown.clone() });
        let health = health.max_decoding_message_size(MAX_HEALTH_BYTES);
        let own = reflection(&backends.services())?.add_service(health).prepare();
        Ok(Self { backends, local_routes: own, limiter: Limiter::new(limits), shutdown })
    }

    /// `origins` are those whose pages may use gRPC-Web.
    pub(crate) fn into_handler(self, origins: &[Origin]) -> impl Handler + use<> {
        let router = Arc::new(self);
        let of_calls = router.clone();
        let calls = service_fn(move |request: Request<Body>| {
            let router = of_calls.clone();
            async move { Ok::<_, Infallible>(router.route(request).await.unwrap_or_else(Status::into_http)) }
        });
        let calls = with_grpc_web(with_middleware(calls), origins);
        service_fn(move |request: Request<Body>| {
            let router = router.clone();
            let calls = calls.clone();
            async move {
                match webhook::is_webhook(&request) {
                    true => Ok(webhook::respond(router.forward_push(request).await)),
                    false => calls.oneshot(request).await,
                }
            }
        })
    }

    /// The service checks the webhook's own token.
    async fn forward_push(&self, request: Request<Body>) -> Result<HeaderMap, Status> {
        let backend = self.backends.by_grpc_service(webhook::SERVICE);
        let backend =
            backend.ok_or_else(|| Status::unimplemented("the hub does not run the source service"))?;
        let _permit = self.limiter.admit(peer_of(&request), None, Instant::now())?;
        let call = webhook::receive(request, &self.limiter).await?;
        Ok(backend.forward(&call).await?.into_parts().0.headers)
    }

    async fn route(&self, request: Request<Body>) -> Result<Response<Body>, Status> {
        let service = request.uri().path().split('/').nth(1).unwrap_or_default();
        if service.starts_with("grpc.") {
            return self.serve_locally(request).await;
        }
        let token = bearer_token(request.headers())?;
        let backend = (self.backends.by_grpc_service(service))
            .ok_or_else(|| Status::unimplemented(format!("the gateway has no backend for {service}")))?;
        let mut permit = self.limiter.admit(peer_of(&request), Some(&token), Instant::now())?;
        let call = BufferedCall::receive(request, token, &self.limiter).await?;
        let response = backend.forward(&call).await?;
        if shows_valid_token(response.headers()) {
            permit.mark_authenticated();
        }
        let response = response.map(|body| match call.is_server_streaming() {
            true => relay::stream(backend.name, body, self.shutdown.child_token()),
            false => relay::unary(backend.name, body),
        });
        Ok(permit.attach_to(response))
    }

    /// Health and reflection tell nothing about the fleet, so they need no token.
    async fn serve_locally(&self, request: Request<Body>) -> Result<Response<Body>, Status> {
        let permit = match request.uri().path() {
            HEALTH_CHECK => None,
            _ => Some(self.limiter.admit(peer_of(&request), None, Instant::now())?),
        };
        let Ok(response) = self.local_routes.clone().oneshot(request).await;
        Ok(match permit {
            Some(permit) => permit.attach_to(response),
            None => response,
        })
    }
}

fn peer_of(request: &Request<Body>) -> IpAddr {
    request.extensions().get().map_or(Ipv4Addr::UNSPECIFIED.into(), SocketAddr::ip)
}

/// A service returns these codes only after it has checked the token. Any other code may come before the check.
fn shows_valid_token(response: &HeaderMap) -> bool {
    let code = response.get(Status::GRPC_STATUS).map_or(Code::Ok, |code| Code::from_bytes(code.as_bytes()));
    matches!(code, Code::Ok | Code::NotFound | Code::PermissionDenied)
}
