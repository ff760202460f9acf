//! The admission and conversion webhook, for what a ValidatingAdmissionPolicy cannot do. It keeps no state.
//!
//! `libs/admission` says which writes are sent here. Those of Windrose's own services never are.

mod app_version;
mod change;
mod clusters;
mod convert;
mod join_tokens;
mod placements;
mod review;
mod source;
mod teams;
mod telemetry;

use std::convert::Infallible;
use std::sync::Arc;

use futures::future::LocalBoxFuture;
use http::{Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;
use kube::Client;
use serde_json::Value;
use tonic::body::Body;
use windrose_admission::{
    MUTATE_CLUSTER, MUTATE_REPLICA_SET, RECORD_CHANGE, VALIDATE_CLUSTER, VALIDATE_JOIN, VALIDATE_PLACEMENT,
    VALIDATE_REPLICA_SET, VALIDATE_WORK,
};
use windrose_api::crds::CONVERSION_PATH;
use windrose_api::work::{FieldError, MAX_MANIFEST_BYTES, awaits_source, check_manifests, check_size};
use windrose_controller::{ErrorExt, FeatureGates, Key, Objects};
use windrose_grpc_server::ServiceRuntime;

use crate::review::{AdmissionRequest, AdmissionResult};

/// An AdmissionReview holds two versions of one object, and a ConversionReview holds one page of a list.
const MAX_BODY_BYTES: usize = 64 << 20;

#[derive(Clone, Debug, clap::Args)]
#[group(id = "webhook")]
pub struct Options {
    /// The most bytes of JSON that the manifests of one work may come to
    #[arg(long = "manifest-limit", alias = "manifestLimit", value_name = "BYTES")]
    #[arg(default_value_t = MAX_MANIFEST_BYTES)]
    manifest_limit: usize,
    #[command(flatten)]
    gates: FeatureGates,
}

/// The client and the settings that the handlers of all admission and conversion requests share.
struct Webhook {
    client: Client,
    manifest_limit: usize,
    default_cluster_set: bool,
}

pub fn run(host: ServiceRuntime, options: Options) -> LocalBoxFuture<'static, anyhow::Result<()>> {
    Box::pin(serve(host, options))
}

async fn serve(host: ServiceRuntime, options: Options) -> anyhow::Result<()> {
    let [default_cluster_set] = options.gates.resolve([("DefaultClusterSet", true)])?;
    let webhook = Arc::new(Webhook {
        client: host.client.clone(),
        manifest_limit: options.manifest_limit,
        default_cluster_set,
    });
    host.serve_http(tower::service_fn(move |request| {
        let webhook = webhook.clone();
        let handle = move |request| async move { respond(webhook.handle(request).await) };
        async move { Ok::<_, Infallible>(telemetry::observe(request, handle).await) }
    }))
    .await
}

/// The status and body for a request that could not be reviewed.
type HttpError = (StatusCode, String);

impl Webhook {
    async fn handle(&self, request: Request<Body>) -> Result<Value, HttpError> {
        let (head, body) = request.into_parts();
        let body = Limited::new(body, MAX_BODY_BYTES).collect().await.map_err(bad_request)?.to_bytes();
        let review = || AdmissionRequest::parse(&body).map_err(bad_request);
        match head.uri.path() {
            VALIDATE_WORK => {
                review().map(|review| review.to_response(self.check_work("spec", &review.object["spec"])))
            }
            VALIDATE_REPLICA_SET => review().map(|review| {
                let spec = &review.object["spec"];
                review.to_response(match awaits_source(spec) {
                    true => Ok(None),
                    false => self.check_work("spec.manifestWorkTemplate", &spec["manifestWorkTemplate"]),
                })
            }),
            MUTATE_CLUSTER => review().map(|review| {
                review.to_response(clusters::set_defaults(
                    &review.object,
                    &review.old_object,
                    self.default_cluster_set,
                    Timestamp::now(),
                ))
            }),
            MUTATE_REPLICA_SET => review()
                .map(|review| review.to_response(Ok(teams::run_as_team(&review.object, &review.namespace)))),
            RECORD_CHANGE => review().map(|review| {
                let user = review.user_info.username.as_deref().unwrap_or_default();
                let manager = review.options["fieldManager"].as_str().unwrap_or_default();
                review.to_response(Ok(Some(change::record(
                    &review.object,
                    &review.old_object,
                    user,
                    manager,
                ))))
            }),
            VALIDATE_CLUSTER => self.run_live_check(&review()?, check_namespace).await,
            VALIDATE_JOIN => self.run_live_check(&review()?, join_tokens::check).await,
            VALIDATE_PLACEMENT => self.run_live_check(&review()?, placements::check).await,
            CONVERSION_PATH => convert::handle(&body).map_err(bad_request),
            path => Err((StatusCode::NOT_FOUND, format!("there is no webhook at {path}"))),
        }
    }

    fn check_work(&self, path: &str, spec: &Value) -> AdmissionResult {
        let checked = check_size(spec, self.manifest_limit).and_then(|()| check_manifests(spec));
        checked
            .map(|()| None)
            .map_err(|fault| FieldError { field: format!("{path}.{}", fault.field), ..fault })
    }

    /// Runs a check that reads from the hub's API server.
    async fn run_live_check<'a, F: Future<Output = kube::Result<AdmissionResult>>>(
        &'a self,
        review: &'a AdmissionRequest,
        check: impl FnOnce(&'a Client, &'a AdmissionRequest) -> F,
    ) -> Result<Value, HttpError> {
        let unavailable = |error: kube::Error| {
            (StatusCode::SERVICE_UNAVAILABLE, format!("reading from the hub: {}", error.one_line()))
        };
        Ok(review.to_response(check(&self.client, review).await.map_err(unavailable)?))
    }
}

/// Refuses to accept a cluster whose namespace is terminating: its permissions would be deleted as soon as they were
/// granted.
async fn check_namespace(client: &Client, review: &AdmissionRequest) -> kube::Result<AdmissionResult> {
    let name = review.object["metadata"]["name"].as_str().unwrap_or_default();
    let namespace = Objects::of::<Namespace>(client).get::<Namespace>(&Key::new("", name)).await?;
    Ok(match namespace.and_then(|namespace| namespace.metadata.deletion_timestamp) {
        Some(_) => Err(FieldError {
            field: "spec.hubAcceptsClient".to_owned(),
            problem: format!("the namespace {name} is being deleted; accept the cluster once it is gone"),
        }),
        None => Ok(None),
    })
}

fn bad_request(error: impl std::fmt::Display) -> HttpError {
    (StatusCode::BAD_REQUEST, format!("the request cannot be read: {error}"))
}

fn respond(result: Result<Value, HttpError>) -> Response<Body> {
    let (status, content_type, text) = match result {
        Ok(review) => (StatusCode::OK, "application/json", review.to_string()),
        Err((status, text)) => (status, "text/plain; charset=utf-8", text),
    };
    let mut response = Response::new(Body::new(text));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static(content_type));
    response
}
