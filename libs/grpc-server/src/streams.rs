//! Response streams that end when the caller loses the permission for them.

use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt};
use tokio::sync::{mpsc, watch};
use tonic::{Response, Status};

use crate::permission::REVIEW_LIFETIME;
use crate::{Access, Caller};

/// The least time between two messages of one stream, which bounds what a watcher can cost.
const PACE: Duration = Duration::from_millis(100);

/// What a handler returns.
pub type Answer<M> = Result<Response<M>, Status>;

/// The responses of a streaming RPC.
pub type Answers<M> = BoxStream<'static, Result<M, Status>>;

pub(crate) type Sender<M> = mpsc::Sender<Result<M, Status>>;

impl Caller {
    /// Sends `build_response()` now, and again whenever it differs after a signal on `changed`.
    ///
    /// A response is built only when the reader is ready for one, so a slow reader skips states instead of queueing
    /// them.
    pub async fn follow<M: Clone + PartialEq + Send + 'static>(
        self,
        permission: Access,
        mut changed: watch::Receiver<()>,
        mut build_response: impl FnMut() -> Result<M, Status> + Send + 'static,
    ) -> Result<Answers<M>, Status> {
        self.admit(&permission).await?;
        Ok(self.stream(permission, |sender| async move {
            let mut last = None;
            while let Ok(permit) = sender.reserve().await {
                changed.mark_unchanged();
                let current = build_response()?;
                if last.as_ref() != Some(&current) {
                    last = Some(current.clone());
                    permit.send(Ok(current));
                }
                tokio::time::sleep(PACE).await;
                changed.changed().await.map_err(|_| stopping())?;
            }
            Ok(())
        }))
    }

    /// Runs `produce` until it ends, the reader leaves, `permission` is revoked or the service stops.
    pub(crate) fn stream<M, F>(self, permission: Access, produce: impl FnOnce(Sender<M>) -> F) -> Answers<M>
    where
        M: Send + 'static,
        F: Future<Output = Result<(), Status>> + Send + 'static,
    {
        let (sender, mut receiver) = mpsc::channel(1);
        let produce = produce(sender.clone());
        tokio::spawn(async move {
            let outcome = tokio::select! {
                outcome = produce => outcome,
                status = self.loses(&permission) => Err(status),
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

    async fn loses(&self, permission: &Access) -> Status {
        loop {
            tokio::time::sleep(REVIEW_LIFETIME).await;
            if let Err(status) = self.require(permission).await {
                return status;
            }
        }
    }
}

fn stopping() -> Status {
    Status::unavailable("this replica is stopping; call again")
}
