//! The faults of a history. Each run has all that suit its deployment, in an order of its own.

use std::time::Duration;

use fastrand::Rng;
use tokio::time::sleep;

use super::deployment::{Deployment, Kind};
use super::history::{Recorder, Span};
use super::workload::{Replica, TIMEOUT};
use crate::proxy::Fault;
use crate::server::*;
use crate::support::*;

/// How far a standby is taken to be behind, at most, when its primary is killed.
const REPLICATION_LAG: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug)]
enum Trouble {
    Network(Fault),
    /// One replica cannot reach Redis, and the others can.
    Partition,
    ScriptFlush,
    Wipe,
    Freeze,
    Restart,
    Crash,
    Handover,
}

impl Trouble {
    fn all_for(kind: Kind, may_wipe: bool) -> Vec<Self> {
        let faults = [
            Fault::Delay(ms(40)),
            Fault::LoseOneAnswer,
            Fault::Hang,
            Fault::Cut,
        ];
        let mut all = Vec::from(faults.map(Self::Network));
        all.extend([Self::Partition, Self::ScriptFlush]);
        all.extend(may_wipe.then_some(Self::Wipe));
        all.extend_from_slice(match kind {
            Kind::Server => &[Self::Freeze, Self::Restart],
            Kind::Cluster => &[Self::Crash, Self::Handover],
            Kind::Sentinels => &[Self::Crash],
        });
        all
    }

    /// Whether Redis must go on deciding every request.
    fn is_harmless(self) -> bool {
        use {Fault::*, Trouble::*};
        matches!(self, Network(Delay(_) | LoseOneAnswer) | ScriptFlush | Wipe)
    }
}

pub async fn make(
    deployment: &mut Deployment,
    replicas: &[Replica],
    may_wipe: bool,
    mut rng: Rng,
    recorder: &Recorder,
) {
    let mut troubles = Trouble::all_for(deployment.kind, may_wipe);
    rng.shuffle(&mut troubles);
    for trouble in troubles {
        sleep(ms(rng.u64(400..800))).await;
        let (from, shard) = (recorder.now(), rng.usize(..deployment.primaries.len()));
        let length = if trouble.is_harmless() {
            ms(300)
        } else {
            TIMEOUT + ms(rng.u64(..700))
        };
        let lose = |from| {
            recorder.history().losses.push(Span {
                from,
                to: recorder.now(),
            })
        };
        let on_all = |words| {
            deployment
                .primaries
                .iter()
                .for_each(|one| one.run::<()>(words))
        };
        recorder
            .history()
            .faults
            .push((format!("{trouble:?}"), from));
        match trouble {
            Trouble::Network(fault) => disturb(replicas, fault, length).await,
            Trouble::Partition => {
                let fault = if rng.bool() { Fault::Hang } else { Fault::Cut };
                disturb(&replicas[rng.usize(..replicas.len())..][..1], fault, length).await;
            }
            Trouble::ScriptFlush => on_all("SCRIPT FLUSH"),
            Trouble::Wipe => {
                on_all("FLUSHALL");
                lose(Duration::ZERO);
            }
            Trouble::Freeze => {
                deployment.primaries[shard].signal("STOP");
                sleep(length).await;
                deployment.primaries[shard].signal("CONT");
            }
            Trouble::Restart => {
                deployment.primaries[shard].kill();
                sleep(length).await;
                deployment.primaries[shard].restart().await;
            }
            Trouble::Crash => {
                deployment.primaries[shard].kill();
                lose(from.saturating_sub(REPLICATION_LAG));
                deployment.await_failover(shard).await;
            }
            Trouble::Handover => deployment.hand_over(shard).await,
        }
        if !trouble.is_harmless() {
            // A timeout can end just as the fault does.
            sleep(ms(100)).await;
            for replica in replicas {
                until_up(&replica.store).await;
            }
            sleep(ms(100)).await;
            for replica in replicas {
                replica.until_leases_are_sent().await;
            }
            recorder.history().outages.push(Span {
                from,
                to: recorder.now(),
            });
        }
    }
    sleep(ms(500)).await;
}

async fn disturb(replicas: &[Replica], fault: Fault, length: Duration) {
    replicas.iter().for_each(|replica| replica.proxy.set(fault));
    sleep(length).await;
    replicas
        .iter()
        .for_each(|replica| replica.proxy.set(Fault::None));
}
