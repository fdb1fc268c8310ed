//! What a request costs, beside the peers: `cargo bench --bench cost [-- WORD]`
//!
//! Each round runs every contender of a case in turn, so that all see the same machine. Times are
//! medians in nanoseconds, and a ratio is the peer's time over ours.

#[path = "../common/mod.rs"]
mod common;
mod direct;
mod floor;
mod layers;
mod waiting;

use common::{ratios, spread};

const ROUNDS: usize = 21;

/// Runs one round, and returns nanoseconds for each operation.
type Contender<'a> = Box<dyn FnMut() -> f64 + 'a>;

struct Case<'a> {
    name: &'a str,
    target: &'a str,
    ours: Contender<'a>,
    peer: Contender<'a>,
    /// The least that any implementation must do.
    floor: Option<Contender<'a>>,
    /// The same without any limit, which is subtracted from the others.
    bare: Option<Contender<'a>>,
}

fn is_chosen(name: &str) -> bool {
    std::env::args()
        .skip(1)
        .find(|arg| !arg.starts_with('-'))
        .is_none_or(|word| name.contains(&word))
}

impl Case<'_> {
    fn run(mut self) {
        if !is_chosen(self.name) {
            return;
        }
        let [mut ours, mut peer, mut floor] = [const { Vec::new() }; 3];
        // The first round only warms up.
        for round in 0..=ROUNDS {
            [&mut ours, &mut peer, &mut floor]
                .into_iter()
                .filter(|_| round == 1)
                .for_each(Vec::clear);
            let bare = self.bare.as_mut().map_or(0.0, |bare| bare());
            ours.push((self.ours)() - bare);
            peer.push((self.peer)() - bare);
            floor.extend(self.floor.as_mut().map(|floor| floor() - bare));
        }
        let median = |times: &[f64]| spread(times.iter().copied())[1];
        let floor = if floor.is_empty() {
            String::new()
        } else {
            format!("{:.0}, {}", median(&floor), ratios(&peer, &floor))
        };
        let Self { name, target, .. } = self;
        println!(
            "| {name} | {:.0} | {:.0} | {} | {target} | {floor} |",
            median(&ours),
            median(&peer),
            ratios(&peer, &ours)
        );
    }
}

fn main() {
    println!(
        "| Case | Ours | Peer | Ratio (range) | Target | Floor, and its ratio |\n|---|---|---|---|---|---|"
    );
    layers::run();
    direct::run();
    waiting::run();
}
