//! Seeded random use of a bulkhead, against a model that is one sorted list.

use std::task::Poll;

use fastrand::Rng;
use tower_weir::{Bulkhead, Key, Priority};

use crate::support::*;

#[derive(Clone, Copy)]
struct Ask {
    id: u32,
    cost: u64,
    key: usize,
    priority: Priority,
}

#[derive(Default)]
struct Model {
    limit: u64,
    reserved: u64,
    held: Vec<Ask>,
    line: Vec<Ask>,
    decided: Vec<(u32, bool)>,
}

impl Model {
    fn fits(&self, ask: &Ask, held: &[Ask]) -> bool {
        let with = |counts: &dyn Fn(&Ask) -> bool| -> u64 {
            held.iter()
                .filter(|held| held.key == ask.key)
                .chain([ask])
                .filter(|held| counts(held))
                .map(|held| held.cost)
                .sum()
        };
        let ordinary = |ask: &Ask| ask.priority != Priority::Essential;
        with(&|_| true) <= self.limit
            && (!ordinary(ask) || with(&ordinary) <= self.limit.saturating_sub(self.reserved))
    }

    fn serve(&mut self) {
        self.line.sort_by_key(|ask| std::cmp::Reverse(ask.priority));
        let mut blocked = [false; 3];
        for ask in std::mem::take(&mut self.line) {
            if !self.fits(&ask, &[]) {
                self.decided.push((ask.id, false));
            } else if !blocked[ask.key] && self.fits(&ask, &self.held) {
                self.decided.push((ask.id, true));
                self.held.push(ask);
            } else {
                blocked[ask.key] = true;
                self.line.push(ask);
            }
        }
    }
}

#[test]
fn costs_classes_keys_cancellations_and_resizes_agree_with_the_model() {
    for seed in sample(100, 0..300) {
        let mut rng = Rng::with_seed(seed);
        let mut model = Model {
            limit: 6,
            reserved: seed % 3,
            ..Model::default()
        };
        let db = Bulkhead::new(model.limit).reserved(model.reserved);
        let (mut permits, mut waiters) = (Vec::new(), Vec::new());
        for id in 0..300 {
            let priority =
                [Priority::Optional, Priority::Normal, Priority::Essential][rng.usize(..3)];
            let ask = Ask {
                id,
                cost: rng.u64(1..5),
                key: rng.usize(..5) % 3 * usize::from(seed % 2 == 0),
                priority,
            };
            let scope = if ask.key == 0 {
                db.with_priority(priority)
            } else {
                db.for_key(Key::new([ask.key as u8]))
                    .with_priority(priority)
            };
            match rng.u8(..10) {
                0 | 1 => {
                    let first = model
                        .line
                        .iter()
                        .all(|waiter| waiter.key != ask.key || waiter.priority < priority);
                    let permit = scope.try_acquire(ask.cost).ok();
                    assert_eq!(
                        permit.is_some(),
                        first && model.fits(&ask, &model.held),
                        "seed {seed}"
                    );
                    model.held.extend(permit.as_ref().map(|_| ask));
                    permits.extend(permit.map(|permit| (id, permit)));
                }
                2..=4 => {
                    model.line.push(ask);
                    waiters.push((id, Box::pin(scope.acquire(ask.cost, FOREVER))));
                }
                5 if !waiters.is_empty() => {
                    let (left, _) = waiters.remove(rng.usize(..waiters.len()));
                    model.line.retain(|waiter| waiter.id != left);
                }
                6 => {
                    model.limit = rng.u64(..10);
                    db.set_limit(model.limit);
                }
                _ if !permits.is_empty() => {
                    let (done, _) = permits.remove(rng.usize(..permits.len()));
                    model.held.retain(|held| held.id != done);
                }
                _ => {}
            }
            model.serve();
            let mut decided = Vec::new();
            waiters.retain_mut(|(id, acquire)| {
                let Poll::Ready(result) = poll_once(acquire) else {
                    return true;
                };
                decided.push((*id, result.is_ok()));
                permits.extend(result.map(|permit| (*id, permit)));
                false
            });
            model.decided.sort_unstable();
            assert_eq!(decided, std::mem::take(&mut model.decided), "seed {seed}");
            let held = model.held.iter().map(|held| held.cost).sum();
            assert_eq!(
                (db.in_flight(), db.queued()),
                (held, model.line.len()),
                "seed {seed}"
            );
        }
        drop((permits, waiters));
        assert_eq!(
            (db.in_flight(), db.queued(), db.snapshot().keys()),
            (0, 0, 0),
            "seed {seed}"
        );
    }
}
