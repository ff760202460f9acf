//! A scripted API server, for tests of the form of requests. Their effect is tested against real API servers.

use std::convert::Infallible;
use std::sync::Arc;

use http_body_util::BodyExt;
use kube::Client;
use kube::client::Body;
use parking_lot::Mutex;
use serde_json::{Value, json};

pub(crate) type Request = http::Request<Value>;

#[derive(Clone, Default)]
pub(crate) struct Requests(Arc<Mutex<Vec<Request>>>);

impl Requests {
    /// The requests since the last call.
    pub(crate) fn take(&self) -> Vec<Request> {
        std::mem::take(&mut *self.0.lock())
    }
}

/// If `answer` returns a [`refusal`], the response has that status code.
pub(crate) fn server(answer: impl Fn(&Request) -> Value + Clone + Send + 'static) -> (Client, Requests) {
    let requests = Requests::default();
    let log = requests.clone();
    let serve = tower::service_fn(move |request: http::Request<Body>| {
        let answer = answer.clone();
        let log = log.clone();
        async move {
            let (head, body) = request.into_parts();
            let body = serde_json::from_slice(&body.collect().await.unwrap().to_bytes()).unwrap_or_default();
            let request = Request::from_parts(head, body);
            let answer = answer(&request);
            log.0.lock().push(request);
            let code = u16::try_from(answer["code"].as_u64().unwrap_or(200)).unwrap();
            let body = Body::from(answer.to_string().into_bytes());
            Ok::<_, Infallible>(http::Response::builder().status(code).body(body).unwrap())
        }
    });
    (Client::new(serve, "default"), requests)
}

pub(crate) fn refusal(code: u16, reason: &str) -> Value {
    json!({"kind": "Status", "status": "Failure", "code": code, "reason": reason, "message": "no"})
}

/// The body of the request, as a server would store it.
pub(crate) fn echo(request: &Request) -> Value {
    let mut stored = request.body().clone();
    let version =
        stored["metadata"]["resourceVersion"].as_str().map_or(0, |version| version.parse::<u32>().unwrap());
    json_patch::merge(
        &mut stored,
        &json!({"metadata": {"uid": "u", "resourceVersion": (version + 1).to_string()}}),
    );
    stored
}
