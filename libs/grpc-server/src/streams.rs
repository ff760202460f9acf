//! Streams that end when the caller loses the right to them.

use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt};
use tokio::sync::{mpsc, watch};
use tonic::{Response, Status};

use crate::access::REVIEW_LIFETIME;
use crate::{Access, Caller};

/// The least time between two answers of one stream, which bounds what a watcher can cost.
const PACE: Duration = Duration::from_millis(100);

/// What a handler returns.
pub type Answer<M> = Result<Response<M>, Status>;

/// The answers of a streaming RPC.
pub type Answers<M> = BoxStream<'static, Result<M, Status>>;

pub(crate) type Sender<M> = mpsc::Sender<Result<M, Status>>;

impl Caller {
    /// Sends `answer()` now, and again whenever it differs after a signal on `changed`.
    ///
    /// An answer is worked out only when the reader is ready for one, so a slow reader skips states
    /// instead of queueing them.
    pub async fn follow<M: Clone + PartialEq + Send + 'static>(
        self,
        access: Access,
        mut changed: watch::Receiver<()>,
        mut answer: impl FnMut() -> Result<M, Status> + Send + 'static,
    ) -> Result<Answers<M>, Status> {
        self.admit(&access).await?;
        Ok(self.stream(access, |sender| async move {
            let mut last = None;
            while let Ok(room) = sender.reserve().await {
                changed.mark_unchanged();
                let current = answer()?;
                if last.as_ref() != Some(&current) {
                    last = Some(current.clone());
                    room.send(Ok(current));
                }
                tokio::time::sleep(PACE).await;
                changed.changed().await.map_err(|_| stopping())?;
            }
            Ok(())
        }))
    }

    /// Runs `produce` until it ends, the reader leaves, `access` is lost or the service stops.
    pub(crate) fn stream<M, F>(self, access: Access, produce: impl FnOnce(Sender<M>) -> F) -> Answers<M>
    where
        M: Send + 'static,
        F: Future<Output = Result<(), Status>> + Send + 'static,
    {
        let (sender, mut receiver) = mpsc::channel(1);
        let produce = produce(sender.clone());
        tokio::spawn(async move {
            let outcome = tokio::select! {
                outcome = produce => outcome,
                refusal = self.loses(&access) => Err(refusal),
                () = self.shutdown().cancelled() => Err(stopping()),
                () = sender.closed() => Ok(()),
            };
            if let Err(status) = outcome {
                // If this fails there is nobody left to tell.
                let _ = sender.send(Err(status)).await;
            }
        });
        stream::poll_fn(move |context| receiver.poll_recv(context)).boxed()
    }

    async fn loses(&self, access: &Access) -> Status {
        loop {
            tokio::time::sleep(REVIEW_LIFETIME).await;
            if let Err(refusal) = self.require(access).await {
                return refusal;
            }
        }
    }
}

fn stopping() -> Status {
    Status::unavailable("this replica is stopping; call again")
}
