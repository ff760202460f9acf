//! Notices when a mounted file is replaced.

use std::path::{Path, PathBuf};
use std::time::Duration;

/// The files are polled: the kubelet swaps a mounted Secret through a symbolic link, which a file watch may miss.
const INTERVAL: Duration = Duration::from_secs(1);

/// Reads the files now. The future returns the first one to change, appear or vanish.
pub(crate) fn first_changed(paths: &[PathBuf]) -> impl Future<Output = &Path> {
    let before: Vec<_> = paths.iter().map(|path| (path, std::fs::read(path).ok())).collect();
    async move {
        while !before.is_empty() {
            tokio::time::sleep(INTERVAL).await;
            for (path, content) in &before {
                if tokio::fs::read(path).await.ok() != *content {
                    return path.as_path();
                }
            }
        }
        std::future::pending().await
    }
}
