//! One limit's way to Redis: it names the limit's keys, and hands its operations to a `Sender`.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use redis::StreamingCredentialsProvider;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, watch};

use super::channel::{Channel, MAX_BACKLOG, Queued, escape_name};
use super::connection::Credentials;
use super::connector::{Connector, Member};
use super::sender::Sender;
use crate::key::Key;
use crate::limit::labels::Kind;
use crate::redis::backend::{Backend, StoreSettings, StoreStatus};
use crate::redis::bulkhead::ops::LeaseOp;
use crate::redis::fleet::Fleet;
use crate::redis::link::{Delivery, Failure, Store};
use crate::redis::rate::ops::RateOp;
use crate::redis::scripts::lease::LeaseScript;
use crate::redis::scripts::rate::RateScript;
use crate::redis::scripts::script::Script;
use crate::redis::unfinished::{MAX_OWED, Unfinished};
use crate::rejection::Reason;
use crate::time::StoreTime;

struct Batcher<S: Script> {
    channel: Arc<Channel<S>>,
    inbox: mpsc::UnboundedSender<Queued<S>>,
}

impl<S: Script> Batcher<S> {
    fn new(connector: Arc<Connector>, store: &StoreSettings, name: &str, script: S) -> Self {
        let prefix = &store.prefix;
        let runtime = connector.prepare(store, S::COMMANDS).clone();
        let channel = Arc::new(Channel {
            script,
            hash: redis::Script::new(S::SOURCE).get_hash().into(),
            connector,
            timeout: store.timeout,
            key_prefix: format!("{prefix}:v1:{}:{}:", S::KIND.label(), escape_name(name)),
            record_prefix: format!("{prefix}:v1:call:{:x}:", fastrand::u64(..)),
            backlog: AtomicUsize::new(0),
        });
        let (inbox, ops) = mpsc::unbounded_channel();
        runtime.spawn(Sender::new(channel.clone()).run(ops));
        Self { channel, inbox }
    }
}

impl<S: Script> Store<S::Op> for Batcher<S> {
    fn is_up(&self, key: Option<Key>) -> bool {
        self.channel.is_up(key)
    }

    fn send(&self, key: Option<Key>, op: S::Op, mut delivery: Delivery<S::Op>) {
        let backlog = self.channel.backlog.load(Relaxed);
        match delivery {
            Delivery::Reply(_) if backlog >= MAX_BACKLOG => delivery.fail(Failure::Backlog),
            Delivery::Owed if backlog >= MAX_OWED => self.unfinished().on_loss(Reason::TooManyKeys),
            _ => _ = self.inbox.send(self.channel.queued(key, op, delivery)),
        }
    }

    fn connections(&self) -> watch::Receiver<u64> {
        self.channel.connector.connections.subscribe()
    }

    fn runtime(&self) -> &Handle {
        self.channel.connector.started()
    }

    fn unfinished(&self) -> &Unfinished {
        &self.channel.connector.unfinished
    }

    fn now(&self) -> StoreTime {
        self.channel.connector.clock.now()
    }
}

impl Backend for Connector {
    fn rates(self: Arc<Self>, settings: &StoreSettings, name: &str) -> Box<dyn Store<RateOp>> {
        let script = RateScript::new(self.clock.clone(), &settings.prefix);
        Box::new(Batcher::new(self, settings, name, script))
    }

    fn leases(self: Arc<Self>, settings: &StoreSettings, name: &str) -> Box<dyn Store<LeaseOp>> {
        let script = LeaseScript::new(settings.lease);
        Box::new(Batcher::new(self, settings, name, script))
    }

    fn enlist(&self, settings: &StoreSettings, kind: Kind, name: &str, fleet: Weak<Fleet>) {
        let (prefix, name) = (&settings.prefix, escape_name(name));
        self.new_members.lock().push(Member {
            key: format!("{prefix}:v1:replicas:{}:{name}", kind.label()),
            fleet,
            counted_in_round: 0.0,
        });
        self.call_roll();
    }

    fn call_roll(&self) {
        self.roll_is_due.notify_one();
    }

    fn set_credentials(&self, provider: Arc<dyn StreamingCredentialsProvider>) {
        *self.credentials.lock() = Some(Credentials(provider));
    }

    fn start(self: Arc<Self>, settings: &StoreSettings) -> Handle {
        self.prepare(settings, &[]).clone()
    }

    fn status(&self) -> watch::Receiver<StoreStatus> {
        self.status.subscribe()
    }

    fn close(&self) {
        self.stop_thread();
    }

    fn unfinished(&self) -> &Unfinished {
        &self.unfinished
    }

    fn hosts(&self) -> &str {
        &self.hosts
    }
}
