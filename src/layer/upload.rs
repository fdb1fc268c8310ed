//! What the layer keeps while a handler reads a watched body, so that it can answer in the handler's place.

use std::sync::Arc;

use http::header::CONTENT_TYPE;
use http::request::Parts;
use http::{HeaderValue, Method, Request};

use super::protocol::HttpWording;
use crate::http::grpc::grpc_content_type;
use crate::http::upload;
use crate::http::watch::Watching;
use crate::limit::guard::Guard;
use crate::limit::shared_slots::SharedSlots;

pub(super) struct Upload {
    pub(super) watching: Watching,
    asked: Asked,
}

/// What a refusal needs to know about a request that the handler has taken.
enum Asked {
    /// A hook may look at any of it.
    Whole(Box<Parts>),
    Outline {
        method: Method,
        grpc_content_type: Option<HeaderValue>,
    },
}

impl Upload {
    pub(super) fn start<'a, B: 'static>(
        req: Request<B>,
        guards: impl IntoIterator<Item = &'a Guard>,
        budgets: impl IntoIterator<Item = &'a Arc<SharedSlots>>,
        wording: &HttpWording,
        reads_refused_body: bool,
    ) -> (Request<B>, Self) {
        let (head, body) = req.into_parts();
        let asked = match wording.on_refusal {
            Some(_) => Asked::Whole(Box::new(head.clone())),
            None => Asked::Outline {
                method: head.method.clone(),
                grpc_content_type: grpc_content_type(&head.headers),
            },
        };
        let budgets = budgets.into_iter().inspect(|slots| slots.watch_declared());
        let budgets = budgets.map(Arc::downgrade).collect();
        let watching = Watching::start(guards);
        let mut req = Request::from_parts(head, body);
        upload::watch(&mut req, &watching, budgets, reads_refused_body);
        (req, Self { watching, asked })
    }

    pub(super) fn head(&self) -> Parts {
        match &self.asked {
            Asked::Whole(head) => (**head).clone(),
            Asked::Outline {
                method,
                grpc_content_type,
            } => {
                let (mut head, ()) = Request::new(()).into_parts();
                head.method = method.clone();
                let content_type = grpc_content_type.clone().map(|value| (CONTENT_TYPE, value));
                head.headers.extend(content_type);
                head
            }
        }
    }
}
