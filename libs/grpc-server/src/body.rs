//! Intercepts the frames of a response body.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body as HttpBody, Frame};
use tonic::Status;
use tonic::body::Body;

use crate::errors::trailers_frame;

type Polled = Poll<Option<Result<Frame<Bytes>, Status>>>;

/// Asks `poll` for each frame of `body`.
///
/// An error drops `body` and is sent as the response's trailers. The caller would otherwise see only a stream reset.
pub fn intercept<B, F>(body: B, poll: F) -> Body
where
    B: HttpBody + Send + Unpin + 'static,
    F: FnMut(Pin<&mut B>, &mut Context<'_>) -> Polled + Send + Unpin + 'static,
{
    Body::new(Intercepted { body: Some(body), poll })
}

struct Intercepted<B, F> {
    body: Option<B>,
    poll: F,
}

impl<B, F> HttpBody for Intercepted<B, F>
where
    B: HttpBody + Unpin,
    F: FnMut(Pin<&mut B>, &mut Context<'_>) -> Polled + Unpin,
{
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Polled {
        let Self { body, poll } = self.get_mut();
        let Some(open) = body else { return Poll::Ready(None) };
        Poll::Ready(ready!(poll(Pin::new(open), context)).map(|frame| {
            frame.or_else(|status| {
                *body = None;
                trailers_frame(&status)
            })
        }))
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(HttpBody::is_end_stream)
    }
}
