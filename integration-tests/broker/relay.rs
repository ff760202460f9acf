//! A CloudEvents server that only passes events on, between sources and agents. It keeps none.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use futures::stream::{self, BoxStream};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status};
use windrose_cloudevents::{Action, Event, SUBSCRIPTION_HEADER, Subresource};
use windrose_proto::cloudevents::cloud_event_service_server::{CloudEventService, CloudEventServiceServer};
use windrose_proto::cloudevents::{CloudEvent, PublishRequest, SubscriptionRequest};

pub(crate) struct Relay {
    pub(crate) address: SocketAddr,
    streams: Streams,
    _task: AbortOnDropHandle<()>,
}

/// The open subscriptions, which serve the CloudEvents service.
#[derive(Clone, Default)]
struct Streams(Arc<Mutex<Vec<Stream>>>, Arc<Faults>);

/// The faults that a test has switched on.
#[derive(Default)]
struct Faults {
    refuses_one: AtomicBool,
    does_not_confirm: AtomicBool,
}

type Stream = (SubscriptionRequest, mpsc::UnboundedSender<CloudEvent>);

impl Relay {
    pub(crate) fn start() -> Self {
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
        let streams = Streams::default();
        let address = incoming.local_addr().unwrap();
        let service = CloudEventServiceServer::new(streams.clone());
        let task =
            tokio::spawn(async { Server::builder().serve_with_incoming(service, incoming).await.unwrap() });
        Self { address, streams, _task: AbortOnDropHandle::new(task) }
    }

    /// The ids of the sources that are subscribed.
    pub(crate) fn sources(&self) -> Vec<String> {
        let streams = self.streams.0.lock();
        let sources = streams.iter().filter(|(asked, to)| asked.cluster_name.is_empty() && !to.is_closed());
        sources.map(|(asked, _)| asked.source.clone()).collect()
    }

    /// Fails the next event from an agent.
    pub(crate) fn refuse_one(&self) {
        self.streams.1.refuses_one.store(true, Relaxed);
    }

    /// Leaves out the header that confirms a subscription.
    pub(crate) fn stop_confirming(&self) {
        self.streams.1.does_not_confirm.store(true, Relaxed);
    }

    /// Ends every stream.
    pub(crate) fn hang_up(&self) {
        self.streams.0.lock().clear();
    }
}

#[tonic::async_trait]
impl CloudEventService for Streams {
    type SubscribeStream = BoxStream<'static, Result<CloudEvent, Status>>;

    async fn publish(&self, request: Request<PublishRequest>) -> Result<Response<()>, Status> {
        let wire = request.into_inner().event.unwrap();
        let event = Event::try_from(wire.clone()).unwrap();
        let is_for_agents = (event.kind.part == Subresource::Spec) != (event.kind.action == Action::Resync);
        if !is_for_agents && self.1.refuses_one.swap(false, Relaxed) {
            return Err(Status::unavailable("not now"));
        }
        for (SubscriptionRequest { cluster_name, .. }, to) in &*self.0.lock() {
            let is_its_cluster = !cluster_name.is_empty() && ["", cluster_name].contains(&event.cluster());
            if if is_for_agents { is_its_cluster } else { cluster_name.is_empty() } {
                let _ = to.send(wire.clone());
            }
        }
        Ok(Response::new(()))
    }

    async fn subscribe(
        &self,
        request: Request<SubscriptionRequest>,
    ) -> Result<Response<Self::SubscribeStream>, Status> {
        let (sender, mut receiver) = mpsc::unbounded_channel();
        let asked = request.into_inner();
        assert_ne!(asked.source.is_empty(), asked.cluster_name.is_empty(), "it names one of the two");
        self.0.lock().push((asked, sender));
        let events = stream::poll_fn(move |context| receiver.poll_recv(context).map(|event| event.map(Ok)));
        let mut response = Response::new(Box::pin(events) as Self::SubscribeStream);
        if !self.1.does_not_confirm.load(Relaxed) {
            response.metadata_mut().insert(SUBSCRIPTION_HEADER, 1.into());
        }
        Ok(response)
    }
}
