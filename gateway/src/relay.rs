//! Relays the body of a response from a replica to the caller.
//!
//! A response that is cut short ends with a status that says why. The caller would otherwise see only a stream reset.

use std::error::Error;
use std::time::Duration;

use bytes::Bytes;
use http_body::{Body as HttpBody, Frame};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Incoming;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tonic::body::Body;
use windrose_grpc_server::errors::trailers_frame;
use windrose_grpc_server::intercept;

use crate::backend::unavailable;
use crate::call::{PREFIX_BYTES, announced_length};

/// How long a reader may read nothing while messages wait. The HTTP/2 window bounds their bytes, but each unread frame
/// also keeps alive the buffer that it shared with other callers' traffic.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

type FrameSender = mpsc::Sender<Result<Frame<Bytes>, Status>>;

/// Relays a unary response, frame by frame.
pub(crate) fn unary(service: &'static str, body: Incoming) -> Body {
    intercept(body, move |body, context| {
        body.poll_frame(context).map_err(|error| unavailable(service, &error))
    })
}

/// Relays a watch. A watch never ends by itself, so `shutdown` ends it, and its caller moves to another gateway.
pub(crate) fn stream(service: &'static str, body: Incoming, shutdown: CancellationToken) -> Body {
    if body.is_end_stream() {
        return Body::empty();
    }
    let (sender, mut receiver) = mpsc::channel(1);
    tokio::spawn(async move {
        let outcome = tokio::select! {
            outcome = forward_messages(service, body, &sender, STALL_TIMEOUT) => outcome,
            () = shutdown.cancelled() => Err(Status::unavailable("this gateway is stopping; call again")),
            () = sender.closed() => Ok(()),
        };
        if let Err(status) = outcome {
            // If this fails there is nobody left to tell.
            let _ = sender.send(trailers_frame(&status)).await;
        }
    });
    Body::new(StreamBody::new(futures::stream::poll_fn(move |context| receiver.poll_recv(context))))
}

/// Sends whole messages only, so that a status can follow wherever the stream stops.
async fn forward_messages<B>(
    service: &str,
    mut body: B,
    sender: &FrameSender,
    stall_timeout: Duration,
) -> Result<(), Status>
where
    B: HttpBody<Data = Bytes, Error: Error + 'static> + Unpin,
{
    let mut pending = Vec::new();
    loop {
        let permit = tokio::time::timeout(stall_timeout, sender.reserve()).await.map_err(|_| {
            Status::unavailable(format!("nothing of this watch was read for {stall_timeout:?}; call again"))
        })?;
        let Ok(permit) = permit else { return Ok(()) };
        let Some(frame) = body.frame().await else { return Ok(()) };
        match frame.map_err(|error| unavailable(service, &error))?.into_data() {
            Ok(data) => pending.extend_from_slice(&data),
            Err(trailers) => {
                permit.send(Ok(trailers));
                return Ok(());
            }
        }
        if let whole @ 1.. = whole_messages(&pending) {
            let rest = pending.split_off(whole);
            permit.send(Ok(Frame::data(std::mem::replace(&mut pending, rest).into())));
        }
    }
}

/// How many of the first bytes make up whole messages.
fn whole_messages(bytes: &[u8]) -> usize {
    let mut rest = bytes;
    while let Some(after) =
        announced_length(rest).and_then(|length| rest.get(length.saturating_add(PREFIX_BYTES)..))
    {
        rest = after;
    }
    bytes.len() - rest.len()
}

#[cfg(test)]
mod tests {
    use futures::{StreamExt, stream};

    use super::*;

    fn body(chunks: &[&'static [u8]]) -> impl HttpBody<Data = Bytes, Error = std::io::Error> + Unpin {
        let data = chunks.iter().map(|&chunk| Ok(Frame::data(Bytes::from_static(chunk))));
        StreamBody::new(stream::iter(data).chain(stream::iter([Err(std::io::Error::other("cut"))])))
    }

    #[tokio::test]
    async fn half_a_message_is_never_sent() {
        let (sender, mut receiver) = mpsc::channel(8);
        let body = body(&[b"\0\0\0", b"\0\x02ab\0\0\0\0\0\0\0\0\0\x03c", b"d"]);
        let cut = forward_messages("status", body, &sender, STALL_TIMEOUT).await.unwrap_err();
        assert_eq!(cut.message(), "the status service is unavailable: cut");
        let sent = receiver.try_recv().unwrap().unwrap().into_data().unwrap();
        assert_eq!(sent, b"\0\0\0\0\x02ab\0\0\0\0\0"[..]);
        assert!(receiver.is_empty());
    }

    #[tokio::test]
    async fn a_reader_who_takes_nothing_is_let_go() {
        let (sender, receiver) = mpsc::channel(1);
        let body = body(&[b"\0\0\0\0\0", b"\0\0\0\0\0"]);
        let cut = forward_messages("status", body, &sender, Duration::from_millis(1)).await.unwrap_err();
        assert_eq!(cut.message(), "nothing of this watch was read for 1ms; call again");
        assert_eq!(receiver.len(), 1);
    }
}
