//! Finds out what a server would do with the scripts, before a request depends on it.

use std::time::Instant;

use redis::RedisResult;

use super::connection::Connection;
use super::connector::Connector;
use super::node::Node;
use crate::time::StoreTime;

/// Every script needs these. In this order, each finds the scratch key as it needs it.
const COMMON: [&str; 4] = ["TIME", "SET", "MGET", "DEL"];

impl Connector {
    /// Checks that the scripts would run, and measures the round trip. A server that is demoted, full or
    /// forbidden to run some command still answers `PING`, and the status would flap.
    ///
    /// Returns how many keys the server has ever evicted, if it is asked and will say.
    pub(super) async fn probe(
        &self,
        node: &Node,
        connection: &Connection,
        asks_for_evictions: bool,
    ) -> RedisResult<Option<u64>> {
        let near = node.failed_key.lock().clone().unwrap_or("-".into());
        let probes = self.probes.lock().clone();
        let mut evicted = None;
        for (prefix, needed) in probes {
            let commands: Vec<_> = COMMON.into_iter().chain(needed).collect();
            let run = async |keys: &[String], commands: &[&str]| {
                let mut script = redis::cmd("EVAL");
                script.arg(include_str!("../scripts/probe.lua"));
                script.arg(keys.len()).arg(keys);
                script.arg(u8::from(asks_for_evictions)).arg(commands);
                let start = Instant::now();
                let answer = connection.query::<(u64, u64, i64)>(&script).await?;
                node.on_round_trip(start.elapsed());
                RedisResult::Ok(answer)
            };
            let scratch = format!("{prefix}:v1:probe:{{{near}}}");
            let (seconds, micros, count) = match run(&[scratch], &commands).await {
                // The slot is another node's, and this one runs a script without keys.
                Err(error) if error.redirect_node().is_some() => {
                    self.layout_changed.notify_one();
                    run(&[], &[]).await?
                }
                answer => answer?,
            };
            self.clock
                .set(StoreTime((seconds * 1_000_000 + micros) * 1000));
            evicted = count.try_into().ok();
        }
        Ok(evicted)
    }

    /// Whether one call may carry any keys. Some proxies send a script to the shard of its first key
    /// without a complaint, so this writes a key and looks for it from the shards of many others.
    pub(super) async fn is_one_server(&self, connection: &Connection) -> bool {
        const LOOKS: usize = 32;
        let Some(prefix) = self.probes.lock().keys().next().cloned() else {
            return false;
        };
        let new_key = || format!("{prefix}:v1:probe:{:x}", fastrand::u64(..));
        let marker = new_key();
        let mut calls = redis::pipe();
        let mut eval = |source: &str, keys: &[&str]| {
            calls.cmd("EVAL").arg(source).arg(keys.len()).arg(keys);
        };
        eval(
            "redis.call('SET', KEYS[1], 1, 'PX', 9000) return 1",
            &[&marker],
        );
        for _ in 0..LOOKS {
            let look = "return redis.call('MGET', KEYS[2])[1] and 1 or 0";
            eval(look, &[&new_key(), &marker]);
        }
        eval("return redis.call('DEL', KEYS[1])", &[&marker]);
        let found = calls
            .query_async::<Vec<u8>>(&mut connection.0.clone())
            .await;
        found.is_ok_and(|found| !found.contains(&0))
    }
}
