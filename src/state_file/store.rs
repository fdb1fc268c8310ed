//! The logs of all limits, in the database. Each save is one transaction.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use redb::{CompactionMode, Database, ReadableDatabase, ReadableTable, TableDefinition};

use super::disk::Disk;
use super::log::{Applicant, Header, Log, Update};
use crate::error::BoxError;
use crate::rate::shards::RateCore;

/// By the number of their log.
const HEADERS: TableDefinition<'_, u64, &[u8]> = TableDefinition::new("headers");
/// By the number of their log, and then their own.
const PAGES: TableDefinition<'_, (u64, u64), &[u8]> = TableDefinition::new("pages");

pub(super) struct Store {
    /// redb refuses all work after a failed write, so it is then closed until the next save.
    database: Option<Database>,
    disk: Disk,
    logs: BTreeMap<u64, Log>,
    /// The most records that there have been since the file was last made to shrink.
    most_records: usize,
}

impl Store {
    pub(super) fn open(path: &Path) -> Result<Self, BoxError> {
        let disk = Disk::open(path)?;
        let database = disk.database()?;
        let mut logs = BTreeMap::new();
        let transaction = database.begin_write()?;
        for entry in transaction.open_table(HEADERS)?.iter()? {
            let (number, header) = entry?;
            let header = postcard::from_bytes(header.value())?;
            logs.insert(number.value(), Log::new(header));
        }
        transaction.abort()?;
        let mut store = Self {
            database: Some(database),
            disk,
            logs,
            most_records: 0,
        };
        store.most_records = store.records();
        Ok(store)
    }

    fn records(&self) -> usize {
        self.logs.values().map(|log| log.header.records).sum()
    }

    fn database(&mut self) -> Result<&mut Database, BoxError> {
        let database = self
            .database
            .take()
            .map_or_else(|| self.disk.database(), Ok)?;
        Ok(self.database.insert(database))
    }

    fn find(&self, applicant: &Applicant) -> Option<u64> {
        let logs = self
            .logs
            .iter()
            .filter(|(_, log)| log.belongs_to(applicant));
        let latest = logs.max_by_key(|(_, log)| (log.core().is_some(), log.header.saved_at.1));
        latest.map(|(&number, _)| number)
    }

    /// The applicant's limiter if that is in use, or else a new one with what the file has of it.
    pub(super) fn attach(&mut self, applicant: Applicant) -> Result<Arc<RateCore>, BoxError> {
        // A limiter that has been dropped must pass on its counts, but not its settings.
        if self
            .find(&applicant)
            .is_some_and(|number| self.logs[&number].is_abandoned())
        {
            _ = self.save(true);
        }
        let Some(number) = self.find(&applicant) else {
            let number = self.logs.last_key_value().map_or(0, |(last, _)| last + 1);
            let log = Log::new(Header::new(applicant.identity.clone()));
            let log = self.logs.entry(number).or_insert(log);
            return log.attach(applicant, std::iter::empty());
        };
        if let Some(core) = self.logs[&number].core() {
            core.set_quota(applicant.quota);
            return Ok(core.clone());
        }
        let table = self.database()?.begin_read()?.open_table(PAGES)?;
        let pages = table
            .range((number, 0)..(number + 1, 0))?
            .rev()
            .map(|entry| {
                let (key, page) = entry?;
                Ok((key.value().1, postcard::from_bytes(page.value())?))
            });
        let log = self.logs.get_mut(&number).expect("it has just been found");
        log.attach(applicant, pages)
    }

    /// A header says when it was saved. Without `all_headers`, only those of logs that have changed are written.
    pub(super) fn save(&mut self, all_headers: bool) -> Result<(), BoxError> {
        self.try_save(all_headers).inspect_err(|_| {
            self.database = None;
            self.logs.values_mut().for_each(Log::start_over);
        })?;
        self.disk.check_that_it_exists()
    }

    fn try_save(&mut self, all_headers: bool) -> Result<(), BoxError> {
        self.database()?;
        let mut updates = Vec::new();
        let mut expired = Vec::new();
        for (&number, log) in &mut self.logs {
            if let Some(update) = log.update()?
                && (all_headers || update.has_changes())
            {
                updates.push((number, update));
            }
            if log.has_expired() {
                expired.push(number);
            }
        }
        if updates.is_empty() && expired.is_empty() {
            return Ok(());
        }
        self.write(&updates, &expired)?;
        for (number, _) in updates.iter().filter(|(_, update)| update.is_last) {
            self.logs.entry(*number).and_modify(Log::detach);
        }
        for number in &expired {
            self.logs.remove(number);
        }
        self.shrink()
    }

    fn write(&mut self, updates: &[(u64, Update)], expired: &[u64]) -> Result<(), BoxError> {
        let transaction = self.database()?.begin_write()?;
        let mut headers = transaction.open_table(HEADERS)?;
        let mut pages = transaction.open_table(PAGES)?;
        for &(number, ref update) in updates {
            headers.insert(number, &*postcard::to_allocvec(&self.logs[&number].header)?)?;
            pages.retain_in((number, 0)..(number, update.delete_before), |_, _| false)?;
            for (page, bytes) in &update.pages {
                pages.insert((number, *page), &**bytes)?;
            }
        }
        for &number in expired {
            headers.remove(number)?;
            pages.retain_in((number, 0)..(number + 1, 0), |_, _| false)?;
        }
        drop((headers, pages));
        Ok(transaction.commit()?)
    }

    /// redb uses freed space again, but gives it back only when asked to. Rewrites alone never free this much.
    fn shrink(&mut self) -> Result<(), BoxError> {
        let records = self.records();
        self.most_records = self.most_records.max(records);
        if self.most_records > 4 * records + 1000 {
            self.most_records = records;
            self.database()?.compact(CompactionMode::Balanced)?;
        }
        Ok(())
    }
}
