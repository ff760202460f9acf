//! gRPC-Web, and the origins whose pages may use it.

use std::convert::Infallible;
use std::str::FromStr;
use std::sync::Arc;

use http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN,
    ACCESS_CONTROL_EXPOSE_HEADERS, ACCESS_CONTROL_MAX_AGE, ACCESS_CONTROL_REQUEST_HEADERS, ORIGIN, VARY,
};
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, Uri};
use tonic::body::Body;
use tonic_web::GrpcWebLayer;
use tower::{Layer, ServiceExt, service_fn};
use windrose_grpc_server::Handler;

/// An error response has no body, so a web page must be able to read the status from the headers.
const EXPOSED_HEADERS: &str = "grpc-status, grpc-message, grpc-status-details-bin, grpc-retry-pushback-ms";

/// An allowed origin, in the form of a browser's `Origin` header.
#[derive(Clone, Debug)]
pub(crate) struct Origin(String);

impl FromStr for Origin {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let url = text.parse::<Uri>().ok().filter(|url| url.scheme().is_some() && url.path() == "/");
        url.ok_or("write it as https://HOST or https://HOST:PORT")?;
        Ok(Self(text.trim_end_matches('/').to_ascii_lowercase()))
    }
}

/// Adds gRPC-Web, and CORS for `origins`. Plain gRPC passes unchanged.
pub(crate) fn with_grpc_web<S: Handler>(service: S, origins: &[Origin]) -> impl Handler + use<S> {
    let service = GrpcWebLayer::new().layer(service);
    let origins = Arc::<[Origin]>::from(origins);
    service_fn(move |request: Request<Body>| {
        let is_allowed = |origin: &&HeaderValue| origins.iter().any(|allowed| allowed.0 == **origin);
        let service = service.clone();
        let origin = request.headers().get(ORIGIN).filter(is_allowed).cloned();
        async move {
            let mut response = match origin.is_some() && request.method() == Method::OPTIONS {
                true => preflight(request.headers()),
                false => service.oneshot(request).await?,
            };
            if let Some(origin) = origin {
                response.headers_mut().extend([
                    (ACCESS_CONTROL_ALLOW_ORIGIN, origin),
                    (ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static(EXPOSED_HEADERS)),
                    (VARY, ORIGIN.into()),
                ]);
            }
            Ok::<_, Infallible>(response)
        }
    })
}

fn preflight(request: &HeaderMap) -> Response<Body> {
    let mut response = Response::new(Body::empty());
    *response.status_mut() = StatusCode::NO_CONTENT;
    let headers = response.headers_mut();
    headers.insert(ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("POST"));
    headers.insert(ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("3600"));
    if let Some(wanted) = request.get(ACCESS_CONTROL_REQUEST_HEADERS) {
        headers.insert(ACCESS_CONTROL_ALLOW_HEADERS, wanted.clone());
    }
    response
}
