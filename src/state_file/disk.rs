//! The file on disk: a line that names its format, and then a redb database.

use std::fs::OpenOptions;
use std::ops::Bound::Unbounded;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use redb::backends::{FileBackend, InMemoryBackend};
use redb::{BackendError, Builder, Database, DatabaseError, StorageBackend};

use crate::error::BoxError;

const TITLE: &str = "tower-weir state file, format ";
const FORMAT: u64 = 1;
/// The format of a file whose database is still being made. A process that finds it starts again.
const UNFINISHED: u64 = 0;
/// Where the database starts, so that its pages are aligned with those of the disk.
const START: u64 = 4096;
/// Pages are read once, so redb's default of 1 GiB would only take memory.
const CACHE_SIZE: usize = 4 << 20;

/// The lock on the file is held here and not by redb, so it lasts while a failed database is opened again.
#[derive(Clone, Debug)]
pub(super) struct Disk(Arc<Locked>);

#[derive(Debug)]
struct Locked {
    file: FileBackend,
    path: PathBuf,
}

impl Drop for Locked {
    fn drop(&mut self) {
        _ = self.file.close();
    }
}

impl Disk {
    /// Creates the file or checks it. A file that fails the check is not written to.
    pub(super) fn open(path: &Path) -> Result<Self, BoxError> {
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(true);
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let file = FileBackend::new(options.open(path)?);
        if !file.try_lock_range(Unbounded, Unbounded)? {
            return Err("it is already in use, probably by another process".into());
        }
        let disk = Self(Arc::new(Locked {
            file,
            path: std::path::absolute(path)?,
        }));
        match disk.format()? {
            Some(UNFINISHED) => disk.create()?,
            Some(FORMAT) => disk.verify().map_err(|cause| {
                format!(
                    "it is damaged ({cause}); restore it, or delete it to start all counts afresh"
                )
            })?,
            Some(newer) => {
                let cause = format!(
                    "a newer tower-weir wrote it in format {newer}, and this one reads format {FORMAT}"
                );
                return Err(cause.into());
            }
            None => return Err("it is damaged, or is not a state file".into()),
        }
        Ok(disk)
    }

    /// Writes to a deleted file succeed, and are lost all the same.
    pub(super) fn check_that_it_exists(&self) -> Result<(), BoxError> {
        match self.0.path.try_exists() {
            Ok(false) => Err("it has been deleted".into()),
            _ => Ok(()),
        }
    }

    fn file(&self) -> &FileBackend {
        &self.0.file
    }

    fn format(&self) -> Result<Option<u64>, BackendError> {
        let mut start = vec![0; self.file().len()?.min(START) as usize];
        if start.is_empty() {
            return Ok(Some(UNFINISHED));
        }
        self.file().read(0, &mut start)?;
        let start = String::from_utf8_lossy(&start);
        let line = start
            .strip_prefix(TITLE)
            .and_then(|rest| rest.split_once('\n'));
        Ok(line.and_then(|(format, _)| match format {
            "unfinished" => Some(UNFINISHED),
            _ => format.parse().ok().filter(|&format| format != UNFINISHED),
        }))
    }

    fn create(&self) -> Result<(), BoxError> {
        let set_format = |format: &dyn std::fmt::Display| {
            let line = format!("{TITLE}{format}\n");
            self.file().write(0, format!("{line:64}").as_bytes())?;
            self.sync_data()
        };
        set_format(&"unfinished")?;
        self.set_len(0)?;
        self.database()?.close()?;
        Ok(set_format(&FORMAT)?)
    }

    /// redb repairs a database as it opens it, so the checksums are verified on a copy.
    fn verify(&self) -> Result<(), BoxError> {
        let mut bytes = vec![0; self.len()?.try_into()?];
        if bytes.is_empty() {
            return Err("it has been cut short".into());
        }
        self.read(0, &mut bytes)?;
        let copy = InMemoryBackend::new();
        copy.set_len(bytes.len() as u64)?;
        copy.write(0, &bytes)?;
        drop(bytes);
        builder()
            .set_check_integrity_on_open(true)
            .create_with_backend(copy)?;
        Ok(())
    }

    pub(super) fn database(&self) -> Result<Database, DatabaseError> {
        builder().create_with_backend(self.clone())
    }
}

fn builder() -> Builder {
    let mut builder = Database::builder();
    builder.set_cache_size(CACHE_SIZE);
    builder
}

impl StorageBackend for Disk {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.file().len()?.saturating_sub(START))
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.file().read(START + offset, out)
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.file().set_len(START + len)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        self.file().sync_data()
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        self.file().write(START + offset, data)
    }
}
