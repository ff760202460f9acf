//! A gateway and fake replicas of the status service, in this process.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bytes::Bytes;
use clap::{Args, FromArgMatches};
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tonic::body::Body;
use tonic::transport::Channel;
use tonic::{Status, Streaming};
use tonic_health::ServingStatus;
use tonic_health::server::{HealthReporter, health_reporter};
use tower::{ServiceExt, service_fn};
use windrose_grpc_server::errors::trailers_frame;
use windrose_grpc_server::{Handler, Listener};
use windrose_proto::v1::status_service_client::StatusServiceClient;
use windrose_proto::v1::{self, WatchWorksResponse};

use crate::Options;

/// Generous, because the machine may be busy.
const TIMEOUT: Duration = Duration::from_secs(60);
/// An empty message, which is valid as any type.
pub(super) const MESSAGE: Bytes = Bytes::from_static(&[0; 5]);

pub(super) async fn with_timeout<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(TIMEOUT, future).await.expect("gave up waiting")
}

pub(super) async fn wait_until(mut holds: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !holds().await {
        assert!(started.elapsed() < TIMEOUT, "gave up waiting");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

pub(crate) fn parse<A: Args + FromArgMatches>(flags: &str) -> A {
    #[allow(deprecated, reason = "it is the provider that the binary uses")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let command = A::augment_args(clap::Command::new("test").no_binary_name(true).args_override_self(true));
    let words = ["--listen=127.0.0.1:0", "--drain-timeout=10m"].into_iter().chain(flags.split_whitespace());
    A::from_arg_matches(&command.try_get_matches_from(words).unwrap()).unwrap()
}

/// A running gateway or replica. Dropping it kills the server.
pub(super) struct Server {
    pub address: SocketAddr,
    pub shutdown: CancellationToken,
    pub task: AbortOnDropHandle<anyhow::Result<()>>,
}

impl Server {
    pub(super) fn gateway(flags: &str) -> Self {
        let options = parse::<Options>(flags);
        let shutdown = CancellationToken::new();
        let listener = Listener::bind(&options.listen).unwrap();
        let address = listener.address().unwrap();
        let serving = crate::serve(listener, &options, shutdown.clone()).unwrap();
        Self { address, shutdown, task: AbortOnDropHandle::new(tokio::spawn(serving)) }
    }

    fn of(service: impl Handler, flags: &str) -> Self {
        let listener = Listener::bind(&parse(flags)).unwrap();
        let shutdown = CancellationToken::new();
        let address = listener.address().unwrap();
        let stop = shutdown.clone();
        let task = tokio::spawn(async move { listener.serve_without_middleware(service, &stop).await });
        Self { address, shutdown, task: AbortOnDropHandle::new(task) }
    }
}

/// A call that has reached a replica, and waits for the test to answer it.
pub(super) struct ReceivedCall {
    pub replica: usize,
    pub headers: HeaderMap,
    pub responder: oneshot::Sender<Response<Body>>,
}

impl ReceivedCall {
    pub(super) fn succeed(self) {
        self.responder.send(success()).unwrap();
    }

    pub(super) fn fail(self, status: Status) {
        self.responder.send(status.into_http()).unwrap();
    }

    /// Begins a streaming response, and returns the sender of its frames.
    pub(super) fn stream(self) -> mpsc::Sender<Result<Frame<Bytes>, Status>> {
        let (sender, mut frames) = mpsc::channel(1);
        let body = StreamBody::new(futures::stream::poll_fn(move |context| frames.poll_recv(context)));
        self.responder.send(Response::new(Body::new(body))).unwrap();
        sender
    }
}

fn success() -> Response<Body> {
    let frames = [Ok(Frame::data(MESSAGE)), trailers_frame(&Status::ok(""))];
    Response::new(Body::new(StreamBody::new(futures::stream::iter(frames))))
}

/// A fake replica. It answers `GetClusterStatus` by itself, with its index, and passes other calls to the test.
pub(super) struct FakeReplica {
    pub server: Server,
    health: HealthReporter,
}

impl FakeReplica {
    pub(super) fn start(
        replica: usize,
        received_calls: mpsc::UnboundedSender<ReceivedCall>,
        flags: &str,
    ) -> Self {
        let (health, health_service) = health_reporter();
        let service = service_fn(move |request: Request<Body>| {
            let health_service = health_service.clone();
            let received_calls = received_calls.clone();
            async move {
                if request.uri().path().starts_with("/grpc.health") {
                    return health_service.oneshot(request).await;
                }
                let (head, body) = request.into_parts();
                let (responder, responded) = oneshot::channel();
                body.collect().await.unwrap();
                let mut response = if head.uri.path().ends_with("/GetClusterStatus") {
                    success()
                } else {
                    let _ = received_calls.send(ReceivedCall { replica, headers: head.headers, responder });
                    responded.await.unwrap_or_else(|_| Status::internal("unanswered").into_http())
                };
                response.headers_mut().insert("replica", replica.into());
                Ok::<_, Infallible>(response)
            }
        });
        Self { server: Server::of(service, flags), health }
    }

    pub(super) async fn report(&self, status: ServingStatus) {
        self.health.set_service_status("", status).await;
    }
}

pub(super) type PendingCall = AbortOnDropHandle<Result<(), Status>>;

/// A gateway, its fake replicas, and a client's channel to the gateway.
pub(super) struct GatewayFixture {
    pub gateway: Server,
    pub replicas: Vec<FakeReplica>,
    pub received_calls: mpsc::UnboundedReceiver<ReceivedCall>,
    pub channel: Channel,
    pub token: &'static str,
}

impl GatewayFixture {
    /// Returns when the gateway uses every replica.
    pub(super) async fn start(replicas: usize, flags: &str) -> Self {
        let (sender, received_calls) = mpsc::unbounded_channel();
        let replicas: Vec<_> =
            (0..replicas).map(|index| FakeReplica::start(index, sender.clone(), "")).collect();
        let backends =
            replicas.iter().map(|replica| format!(" --backend=status=http://{}", replica.server.address));
        let gateway = Server::gateway(&(flags.to_owned() + &backends.collect::<String>()));
        let channel = Channel::from_shared(format!("http://{}", gateway.address)).unwrap().connect_lazy();
        let fixture = Self { gateway, replicas, received_calls, channel, token: "secret" };
        if fixture.replicas.len() > 1 {
            fixture.wait_until_balanced_over(&(0..fixture.replicas.len()).collect::<Vec<_>>()).await;
        }
        fixture
    }

    /// Waits until four rounds of calls on one connection go evenly to these replicas and no others.
    pub(super) async fn wait_until_balanced_over(&self, replicas: &[usize]) {
        let mut expected = replicas.repeat(4);
        expected.sort_unstable();
        wait_until(async || {
            let mut answered = Vec::new();
            for _ in &expected {
                answered.push(self.probe().await.unwrap());
            }
            answered.sort_unstable();
            answered == expected
        })
        .await;
    }

    pub(super) fn client(&self) -> StatusServiceClient<Channel> {
        StatusServiceClient::new(self.channel.clone())
    }

    pub(super) fn request<M>(&self, message: M) -> tonic::Request<M> {
        let mut request = tonic::Request::new(message);
        request.metadata_mut().insert("authorization", format!("Bearer {}", self.token).parse().unwrap());
        request
    }

    /// A read that needs no help from the test. Returns the index of the replica that answered.
    pub(super) async fn probe(&self) -> Result<usize, Status> {
        let response = self.client().get_cluster_status(self.request(Default::default())).await?;
        Ok(response.metadata().get("replica").unwrap().to_str().unwrap().parse().unwrap())
    }

    pub(super) fn read(&self) -> PendingCall {
        let mut client = self.client();
        let request = self.request(v1::GetWorkRequest::default());
        AbortOnDropHandle::new(tokio::spawn(async move { client.get_work(request).await.map(drop) }))
    }

    pub(super) fn write(&self) -> PendingCall {
        let mut client = self.client();
        let request = self.request(v1::DeleteWorkRequest::default());
        AbortOnDropHandle::new(tokio::spawn(async move { client.delete_work(request).await.map(drop) }))
    }

    /// Both ends of a watch.
    pub(super) async fn watch(
        &mut self,
    ) -> (Streaming<WatchWorksResponse>, mpsc::Sender<Result<Frame<Bytes>, Status>>) {
        let mut client = self.client();
        let request = self.request(v1::WatchWorksRequest::default());
        let (response, frames) =
            tokio::join!(client.watch_works(request), async { self.next_call().await.stream() });
        (response.unwrap().into_inner(), frames)
    }

    pub(super) async fn next_call(&mut self) -> ReceivedCall {
        with_timeout(self.received_calls.recv()).await.unwrap()
    }

    pub(super) fn kill(&self, replica: usize) {
        self.replicas[replica].server.task.abort();
    }
}

pub(super) async fn outcome(call: PendingCall) -> Result<(), Status> {
    with_timeout(call).await.unwrap()
}
