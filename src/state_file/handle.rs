//! The public handle of a state file, and the thread that saves to it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;
use std::{fmt, io};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::log::{Applicant, Identity};
use super::store::Store;
use crate::error::{ConfigError, check_name};
use crate::limit::interface::Sending;
use crate::quota::value::Quota;
use crate::rate::limiter::{RateLimiter, Saver};

/// The pause between two saves, which leaves most of a second for the saving.
const INTERVAL: Duration = Duration::from_millis(250);
/// A save after a failure writes every key, so those are further apart.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// A file in which local rate limits survive a restart. Clones share it.
///
/// A thread saves what has changed within a second, and also at a [drain](crate::LimitLayer::drain). Dropping the
/// last clone and the last limiter waits for one more save, and closes the file. In a limits file, write
/// `[state]` instead. See the [guide](crate::guide::state).
///
/// ```
/// use tower_weir::{Key, Quota, StateFile};
///
/// # let directory = tempfile::tempdir()?;
/// # let path = directory.path().join("weir.state");
/// let logins = StateFile::open(&path)?.limiter("logins", Quota::per_hour(5))?;
/// logins.for_key(Key::new("ada")).try_acquire(3)?;
/// drop(logins);
///
/// // After a restart:
/// let logins = StateFile::open(&path)?.limiter("logins", Quota::per_hour(5))?;
/// assert_eq!(logins.for_key(Key::new("ada")).available(), 2);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct StateFile(Arc<Shared>);

/// The thread has no reference to this, so it never has to wait for itself to end.
struct Shared {
    path: PathBuf,
    /// Requests never take this lock.
    store: Arc<Mutex<Store>>,
    thread: Option<(mpsc::Sender<Flush>, JoinHandle<()>)>,
}

type Flush = oneshot::Sender<io::Result<()>>;

// A panic while saving ends the thread, and every later flush reports that.
impl std::panic::RefUnwindSafe for Shared {}

impl StateFile {
    /// Opens the file, or creates it if it is missing. It needs no runtime.
    ///
    /// # Errors
    ///
    /// If the file cannot be written, is damaged, comes from a newer version or is in use. It is left as it is.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let path = path.as_ref();
        let store = Store::open(path).map_err(|cause| ConfigError(describe(path, cause)))?;
        let store = Arc::new(Mutex::new(store));
        let (flushes, received) = mpsc::channel();
        let thread = std::thread::Builder::new()
            .name("weir-state".into())
            .spawn({
                let (store, path) = (store.clone(), path.to_owned());
                move || keep_saving(&store, &path, &received)
            });
        let thread = thread.map_err(|cause| ConfigError(describe(path, cause)))?;
        Ok(Self(Arc::new(Shared {
            path: path.into(),
            store,
            thread: Some((flushes, thread)),
        })))
    }

    /// A limiter that is [named](RateLimiter::named) `name`, and carries on from the last one of that name under
    /// today's `quota`. While that one is still in use, this returns it and sets its quota.
    ///
    /// The file does not know how your code makes its keys, so choose a new name when their meaning changes.
    ///
    /// # Errors
    ///
    /// If the name is not 1 to 64 printable ASCII characters, or the file cannot be read.
    pub fn limiter(&self, name: &str, quota: Quota) -> Result<RateLimiter, ConfigError> {
        check_name(name)?;
        let identity = Identity {
            name: name.into(),
            key: None,
        };
        let applicant = Applicant {
            identity,
            takes_any_key: false,
            quota,
            overrides: Vec::new(),
        };
        Ok(self.attach(applicant)?.named(name))
    }

    pub(crate) fn attach(&self, applicant: Applicant) -> Result<RateLimiter, ConfigError> {
        let core = self.0.store.lock().attach(applicant);
        Ok(RateLimiter {
            core: core.map_err(|cause| ConfigError(describe(&self.0.path, cause)))?,
            saver: Some(self.0.clone()),
        })
    }

    /// Saves now. The future ends when all that was counted before this call is on the disk.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let directory = tempfile::tempdir()?;
    /// # let state = tower_weir::StateFile::open(directory.path().join("weir.state"))?;
    /// if let Err(error) = state.flush().await {
    ///     eprintln!("a restart would lose counts: {error}");
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// If the write fails, as on a full disk. The limits go on working, and saving is tried again each second.
    pub fn flush(&self) -> impl Future<Output = io::Result<()>> + Send + Sync + use<> {
        self.0.flush()
    }
}

impl Shared {
    fn flush(&self) -> impl Future<Output = io::Result<()>> + Send + Sync + use<> {
        let (flush, answer) = oneshot::channel();
        if let Some((flushes, _)) = &self.thread {
            _ = flushes.send(flush);
        }
        async {
            answer
                .await
                .map_err(|_| io::Error::other("the state file's thread has ended"))?
        }
    }
}

impl Saver for Shared {
    fn save(&self) -> Sending {
        let flush = self.flush();
        // The thread reports a failure itself.
        Box::pin(async { flush.await.or(Ok(())) })
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if let Some((flushes, thread)) = self.thread.take() {
            drop(flushes);
            _ = thread.join();
        }
    }
}

fn describe(path: &Path, cause: impl fmt::Display) -> String {
    format!("the state file {}: {cause}", path.display())
}

/// Saves once more when the channel closes.
fn keep_saving(store: &Mutex<Store>, path: &Path, flushes: &mpsc::Receiver<Flush>) {
    #[cfg(feature = "tracing")]
    let warning = crate::warning::Warning::new();
    let mut pause = INTERVAL;
    loop {
        let first = flushes.recv_timeout(pause);
        let is_last = matches!(first, Err(RecvTimeoutError::Disconnected));
        let waiting: Vec<_> = first.into_iter().chain(flushes.try_iter()).collect();
        let result = store.lock().save(is_last || !waiting.is_empty());
        let result = result.map_err(|cause| describe(path, cause));
        pause = if result.is_ok() {
            INTERVAL
        } else {
            RETRY_INTERVAL
        };
        #[cfg(feature = "metrics")]
        crate::limit::metrics::saved(result.is_ok());
        #[cfg(feature = "tracing")]
        if let Err(error) = &result
            && warning.is_due()
        {
            tracing::warn!(target: "tower_weir", error, "cannot save the limits' state");
        }
        for flush in waiting {
            _ = flush.send(result.clone().map_err(io::Error::other));
        }
        if is_last {
            return;
        }
    }
}

impl fmt::Debug for StateFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StateFile").field(&self.0.path).finish()
    }
}
