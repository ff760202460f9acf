//! Response streams that end when the caller loses the permission for them.

use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt};
use tokio::sync::{mpsc, watch};
use tonic::{Response, Status};

use crate::permission::REVIEW_LIFETIME;
use crate::{Caller, Permission};

/// The least time between two messages of one stream, which bounds what a watcher can cost.
const MIN_SEND_INTERVAL: Duration = Duration::from_millis(100);

/// What a handler returns.
pub type RpcResult<M> = Result<Response<M>, Status>;

/// The responses of a streaming RPC.
pub type ResponseStream<M> = BoxStream<'static, Result<M, Status>>;

pub(crate) type ResponseSender<M> = mpsc::Sender<Result<M, Status>>;

impl Caller {
    /// Sends `build_response()` now, and again whenever it differs after a signal on `changed`.
    ///
    /// A response is built only when the reader is ready for one, so a slow reader skips states instead of queueing
    /// them.
    pub async fn stream_changes<M: Clone + PartialEq + Send + 'static>(
        self,
        permission: Permission,
        mut changed: watch::Receiver<()>,
        mut build_response: impl FnMut() -> Result<M, Status> + Send + 'static,
    ) -> Result<ResponseStream<M>, Status> {
        self.require_and_wait_ready(&permission).await?;
        Ok(self.stream(permission, |sender| async move {
            let mut last = None;
            while let Ok(permit) = sender.reserve().await {
                changed.mark_unchanged();
                let current = build_response()?;
                if last.as_ref() != Some(&current) {
                    last = Some(current.clone());
                    permit.send(Ok(current));
                }
                tokio::time::sleep(MIN_SEND_INTERVAL).await;
                changed.changed().await.map_err(|_| stopping())?;
            }
            Ok(())
        }))
    }

    /// Runs `produce` until it ends, the reader leaves, `permission` is revoked or the service stops.
    pub(crate) fn stream<M, F>(
        self,
        permission: Permission,
        produce: impl FnOnce(ResponseSender<M>) -> F,
    ) -> ResponseStream<M>
    where
        M: Send + 'static,
        F: Future<Output = Result<(), Status>> + Send + 'static,
    {
        let (sender, mut receiver) = mpsc::channel(1);
        let produce = produce(sender.clone());
        tokio::spawn(async move {
            let outcome = tokio::select! {
                outcome = produce => outcome,
                status = self.until_denied(&permission) => Err(status),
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

    async fn until_denied(&self, permission: &Permission) -> Status {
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
