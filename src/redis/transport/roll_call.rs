//! Tells Redis once a second which limits this replica has, and hears how many others have them.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::call::ScriptCall;
use super::connector::{Connector, Member};
use crate::redis::scripts::script::{micros, numbers, push};
use crate::time::StoreTime;

/// Half a round of `roll_call.lua`.
const INTERVAL: Duration = Duration::from_secs(1);
/// A new limit or a pause is announced at once, but no more often than this.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(50);

impl Connector {
    pub(super) async fn keep_calling_roll(self: Arc<Self>) {
        let mut members = Vec::new();
        loop {
            members.append(&mut self.new_members.lock());
            members.retain(|member| member.fleet.strong_count() > 0);
            let groups = members.chunks_mut(self.keys_in_a_call());
            join_all(groups.map(|group| self.announce_members(group))).await;
            sleep(SHORTEST_INTERVAL).await;
            _ = timeout(INTERVAL - SHORTEST_INTERVAL, self.roll_is_due.notified()).await;
        }
    }

    async fn announce_members(self: &Arc<Self>, members: &mut [Member]) {
        let keys: Vec<_> = members.iter().map(|member| member.key.clone()).collect();
        let fleet_of = |member: &Member| member.fleet.upgrade().unwrap_or_default();
        let mut arguments = Vec::new();
        for member in &*members {
            let fleet = fleet_of(member);
            let size = fleet.counted().into();
            let pause = micros(fleet.paused_until());
            push(&mut arguments, [member.counted_in_round, size, pause]);
        }
        let call = ScriptCall {
            source: include_str!("../scripts/roll_call.lua"),
            hash: None,
            keys: &keys,
            arguments: &arguments,
            timeout: self.longest_timeout(),
            may_have_run: false,
        };
        let answer = numbers(&call.run(self).await.unwrap_or_default());
        for (member, &[round, size, pause]) in members.iter_mut().zip(answer.as_chunks().0) {
            member.counted_in_round = round;
            let paused_until = StoreTime((pause as u64).saturating_mul(1000));
            fleet_of(member).on_roll_call(size as u32, paused_until);
        }
    }
}
