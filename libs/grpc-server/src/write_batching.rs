//! Batches the responses that are ready at the same time into one write to the socket.
//!
//! HTTP/2 flushes after each message of over 256 bytes. That is a TLS record, a system call and a wake-up of the peer
//! for each call, and they cost more than a response from a cache does.

use std::pin::pin;
use std::time::Duration;

use tokio::io::{self, AsyncRead, AsyncWrite, AsyncWriteExt, DuplexStream, Join, ReadHalf};

/// The most bytes that are buffered for a peer that does not read.
const BUFFER_BYTES: usize = 32 << 10;
/// How long the peer has to read the buffered bytes, once serving has ended.
const LINGER: Duration = Duration::from_secs(10);

/// Reads from the socket, and writes to a buffer.
pub(crate) type BatchedStream<T> = Join<ReadHalf<T>, DuplexStream>;

/// Runs `serve` on `stream`. Whenever `serve` yields, what it has written is sent, so nothing waits for a timer.
pub(crate) async fn batch_writes<T, F>(stream: T, serve: impl FnOnce(BatchedStream<T>) -> F)
where
    T: AsyncRead + AsyncWrite,
    F: Future<Output = ()>,
{
    let (reader, mut writer) = io::split(stream);
    let (buffer_writer, mut buffer_reader) = io::duplex(BUFFER_BYTES);
    let mut sending = pin!(async {
        io::copy(&mut buffer_reader, &mut writer).await?;
        writer.shutdown().await
    });
    tokio::select! {
        biased;
        () = serve(io::join(reader, buffer_writer)) => {}
        _broken = &mut sending => return,
    }
    let _ = tokio::time::timeout(LINGER, sending).await;
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;
    use tokio::net::UnixStream;

    use super::*;

    #[tokio::test]
    async fn flushes_wait_for_a_pause_and_the_end_loses_nothing() {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair().unwrap();
        let [ours, mut peer] = [ours, theirs.try_clone().unwrap()].map(|socket| {
            socket.set_nonblocking(true).unwrap();
            UnixStream::from_std(socket).unwrap()
        });
        ours.writable().await.unwrap();
        let rest = vec![b'.'; 10 * BUFFER_BYTES];
        let talking = batch_writes(ours, async |mut stream| {
            for word in ["one", "two"] {
                stream.write_all(word.as_bytes()).await.unwrap();
                stream.flush().await.unwrap();
            }
            assert!(std::io::Read::read(&mut &theirs, &mut [0]).is_err(), "a flush was sent by itself");
            stream.read_u8().await.unwrap();
            stream.write_all(&rest).await.unwrap();
        });
        let listening = async {
            let mut first = [0; 6];
            let mut last = Vec::new();
            peer.read_exact(&mut first).await.unwrap();
            peer.write_u8(0).await.unwrap();
            peer.read_to_end(&mut last).await.unwrap();
            assert!(first == *b"onetwo" && last == rest);
        };
        tokio::join!(talking, listening);
    }
}
