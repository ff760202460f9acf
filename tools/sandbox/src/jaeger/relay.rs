//! Takes OTLP and passes it to a Jaeger older than 1.35, which has only its own protocol.

use std::net::{SocketAddr, TcpListener};

use anyhow::{Context, Result};
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::{
    TraceService, TraceServiceServer,
};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use tonic::client::Grpc;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Server};
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;

use super::model::{POST_SPANS, PostSpansRequest};
use super::translate;
use crate::background::BackgroundTask;

/// Listens on `otlp` from the moment it returns.
pub(super) fn start(otlp: SocketAddr, collector: SocketAddr) -> Result<BackgroundTask> {
    let listener = TcpListener::bind(otlp).with_context(|| format!("cannot listen on {otlp}"))?;
    listener.set_nonblocking(true)?;
    BackgroundTask::spawn("otlp-relay".to_owned(), async move {
        let relay = Relay { jaeger: Channel::from_shared(format!("http://{collector}"))?.connect_lazy() };
        let incoming =
            TcpIncoming::from(tokio::net::TcpListener::from_std(listener)?).with_nodelay(Some(true));
        Ok(Server::builder().serve_with_incoming(TraceServiceServer::new(relay), incoming).await?)
    })
}

struct Relay {
    jaeger: Channel,
}

#[tonic::async_trait]
impl TraceService for Relay {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        let mut jaeger = Grpc::new(self.jaeger.clone());
        for spans in request.into_inner().resource_spans {
            let request = Request::new(PostSpansRequest { batch: Some(translate::batch(spans)) });
            jaeger.ready().await.map_err(|error| Status::unavailable(format!("Jaeger is down: {error}")))?;
            let path = ::http::uri::PathAndQuery::from_static(POST_SPANS);
            jaeger.unary(request, path, ProstCodec::<_, ()>::default()).await?;
        }
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}
