//! Reloads a limits file when its contents change.

use std::path::PathBuf;
use std::time::Duration;

use super::file::config::FileText;
use super::file::fault::Fault;
use super::file::schema::File;
use super::limits::Limits;
use crate::error::ConfigError;

const INTERVAL: Duration = Duration::from_millis(500);

impl Limits {
    /// Reloads the file at `path` whenever its contents change, and tells `report` how that went. The
    /// future never ends, so spawn it.
    ///
    /// It compares contents and not dates, so a Kubernetes ConfigMap works, unless it is mounted with `subPath`,
    /// which Kubernetes never updates. It acts once two reads 500 ms apart agree, which skips a file that is
    /// still being written. It never lets a file without limits replace those in force, because such a file has
    /// probably been cut short. After an error the old limits stay in force.
    ///
    /// ```no_run
    /// use tower_weir::{Limits, LimitsConfig};
    ///
    /// # #[tokio::main] async fn main() -> Result<(), tower_weir::ConfigError> {
    /// let limits = Limits::new(LimitsConfig::load("limits.toml")?);
    /// tokio::spawn(limits.watch("limits.toml", |result| match result {
    ///     Ok(()) => eprintln!("reloaded the limits"),
    ///     Err(error) => eprintln!("kept the old limits: {error}"),
    /// }));
    /// # Ok(()) }
    /// ```
    pub fn watch<P: Into<PathBuf>, F: FnMut(Result<(), ConfigError>) + Send>(
        &self,
        path: P,
        mut report: F,
    ) -> impl Future<Output = ()> + Send + use<P, F> {
        let limits = self.clone();
        let path = path.into();
        let mut acted_on = Ok(self.registry().config.source.text.clone());
        async move {
            let mut previous = None;
            loop {
                let file = path.clone();
                let Ok(read) = tokio::task::spawn_blocking(move || FileText::read(&file)).await
                else {
                    return;
                };
                let text = read
                    .as_ref()
                    .map(|source| source.text.clone())
                    .map_err(Clone::clone);
                if previous.as_ref() == Some(&text) && text != acted_on {
                    acted_on = text.clone();
                    // A large file takes long enough to parse that it would hold up other tasks.
                    let limits = limits.clone();
                    let reload = tokio::task::spawn_blocking(move || limits.apply(read?));
                    let Ok(result) = reload.await else { return };
                    report(result);
                }
                previous = Some(text);
                tokio::time::sleep(INTERVAL).await;
            }
        }
    }

    fn apply(&self, source: FileText) -> Result<(), ConfigError> {
        let config = source.parse()?;
        let has_limits = |file: &File| file.sections().next().is_some();
        let had_limits = has_limits(&self.registry().config.file);
        let cause = match has_limits(&config.file) {
            false if config.file.requests == Default::default() => {
                "the file is empty, and applying it would drop every limit"
            }
            false if had_limits => {
                "the file has no limits, as if it had been cut short, and applying it would drop them all"
            }
            _ => return self.reload(config),
        };
        Err(config.error(&Fault::new(&[], cause)))
    }
}
