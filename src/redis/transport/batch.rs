//! One limit's way to Redis: it names the limit's keys, and hands its operations to a `Sender`.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use tokio::runtime::Handle;
use tokio::sync::{mpsc, watch};

use super::channel::{Channel, MAX_BACKLOG, Queued, escape};
use super::connector::Connector;
use super::sender::Sender;
use crate::key::Key;
use crate::redis::backend::{Backend, StoreSettings, StoreStatus, Unfinished};
use crate::redis::bulkhead::ops::LeaseOp;
use crate::redis::link::{Delivery, Failure, Store};
use crate::redis::rate::ops::{RateAnswer, RateOp};
use crate::redis::scripts::lease::LeaseScript;
use crate::redis::scripts::rate::RateScript;
use crate::redis::scripts::script::Script;
use crate::time::StoreTime;

struct Batcher<S: Script> {
    channel: Arc<Channel<S>>,
    inbox: mpsc::UnboundedSender<Queued<S>>,
}

impl<S: Script> Batcher<S> {
    fn new(connector: Arc<Connector>, store: &StoreSettings, name: &str, script: S) -> Self {
        let prefix = &store.prefix;
        connector.prepare(prefix, store.timeout, S::COMMANDS);
        let channel = Arc::new(Channel {
            script,
            hash: redis::Script::new(S::SOURCE).get_hash().into(),
            connector,
            timeout: store.timeout,
            key_prefix: format!("{prefix}:v1:{}:{}:", S::KIND.label(), escape(name, &[':'])),
            record_prefix: format!("{prefix}:v1:call:{:x}:", fastrand::u64(..)),
            backlog: AtomicUsize::new(0),
        });
        let (inbox, ops) = mpsc::unbounded_channel();
        channel
            .connector
            .started()
            .spawn(Sender::new(channel.clone()).run(ops));
        Self { channel, inbox }
    }
}

impl<S: Script> Store<S::Op, S::Answer> for Batcher<S> {
    fn is_up(&self, key: Option<Key>) -> bool {
        self.channel.is_up(key)
    }

    fn send(&self, key: Option<Key>, op: S::Op, mut delivery: Delivery<S::Answer>) {
        if let Delivery::Callback(reply) = &mut delivery
            && self.channel.backlog.load(Relaxed) >= MAX_BACKLOG
        {
            return reply.fail(Failure::Backlog);
        }
        self.channel.backlog.fetch_add(1, Relaxed);
        let _unfinished = self.channel.connector.unfinished.token();
        _ = self.inbox.send(Queued {
            key,
            op,
            delivery,
            sent: Instant::now(),
            _unfinished,
        });
    }

    fn connections(&self) -> watch::Receiver<u64> {
        self.channel.connector.connections.subscribe()
    }

    fn runtime(&self) -> &Handle {
        self.channel.connector.started()
    }

    fn now(&self) -> StoreTime {
        self.channel.connector.clock.now()
    }
}

impl Backend for Connector {
    fn rates(
        self: Arc<Self>,
        settings: &StoreSettings,
        name: &str,
    ) -> Box<dyn Store<RateOp, RateAnswer>> {
        let script = RateScript::new(self.clock.clone(), &settings.prefix);
        Box::new(Batcher::new(self, settings, name, script))
    }

    fn leases(
        self: Arc<Self>,
        settings: &StoreSettings,
        name: &str,
    ) -> Box<dyn Store<LeaseOp, u64>> {
        Box::new(Batcher::new(
            self,
            settings,
            name,
            LeaseScript::new(settings.lease),
        ))
    }

    fn status(self: Arc<Self>, settings: &StoreSettings) -> watch::Receiver<StoreStatus> {
        self.prepare(&settings.prefix, settings.timeout, &[]);
        self.status.subscribe()
    }

    fn runtime(self: Arc<Self>) -> Handle {
        self.started().clone()
    }

    fn unfinished(&self) -> &Unfinished {
        &self.unfinished
    }

    fn hosts(&self) -> &str {
        &self.hosts
    }
}
