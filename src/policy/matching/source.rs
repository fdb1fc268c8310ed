//! Reads the values of a request that the limits file refers to.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use http::request::Parts;
use http::{HeaderName, Method};
use smallvec::SmallVec;

use crate::error::excerpt;
use crate::http::address::{ClientAddress, Unidentified, unless_address_failed};
use crate::http::head::Head;
use crate::http::path::{self, Segments};
use crate::http::text::digits;
use crate::http::{cookies, credentials, host};

/// Where a value comes from, as the file writes it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Source {
    Address,
    Host,
    Method,
    Path,
    Header(HeaderName),
    Query(String),
    Cookie(String),
    Param(String),
    App(String),
}

impl Source {
    /// A value as an operator writes it, in the one spelling that requests are read into.
    pub(crate) fn spell(&self, text: &str) -> Result<Vec<u8>, String> {
        let bytes = text.as_bytes();
        Ok(match self {
            Self::Host => host::normalize(bytes).to_vec(),
            Self::Method if text.eq_ignore_ascii_case("HEAD") => {
                return Err("HEAD runs the handler of GET, so it counts as GET".into());
            }
            Self::Method => bytes.to_ascii_uppercase(),
            Self::Path => rooted(&path::cleaned(bytes)).to_vec(),
            Self::Header(name) => credentials::normalize(name, bytes).into(),
            Self::Cookie(_) => cookies::normalize(bytes).into(),
            _ => bytes.into(),
        })
    }
}

/// State files hold this text, so it can never change.
impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address => f.write_str("ip"),
            Self::Host => f.write_str("host"),
            Self::Method => f.write_str("method"),
            Self::Path => f.write_str("path"),
            Self::Header(name) => write!(f, "header:{name}"),
            Self::Query(name) => write!(f, "query:{name}"),
            Self::Cookie(name) => write!(f, "cookie:{name}"),
            Self::Param(name) => write!(f, "param:{name}"),
            Self::App(name) => write!(f, "app:{name}"),
        }
    }
}

pub(crate) fn rooted(path: &Segments) -> SmallVec<[u8; 128]> {
    let mut text = SmallVec::from_slice(b"/");
    text.extend_from_slice(path.rest(0));
    text
}

type ReadText = dyn for<'a> Fn(&'a Parts) -> Option<Cow<'a, str>> + Send + Sync;
type ReadNumber = dyn Fn(&Parts) -> Option<u64> + Send + Sync;

/// A value that the application has registered.
#[derive(Clone)]
pub(crate) struct AppValue {
    name: Arc<str>,
    read: Read,
}

#[derive(Clone)]
pub(crate) enum Read {
    Text(Arc<ReadText>),
    Number(Arc<ReadNumber>),
}

impl AppValue {
    pub(crate) fn number(&self, req: &Parts) -> Result<Option<u64>, Unidentified> {
        unless_address_failed(|| match &self.read {
            Read::Number(read) => read(req),
            Read::Text(read) => digits(read(req)?.trim().as_bytes()),
        })
    }
}

#[derive(Clone, Default)]
pub(crate) struct AppValues(BTreeMap<String, AppValue>);

impl AppValues {
    pub(crate) fn add(&mut self, name: &str, read: Read) {
        let value = AppValue {
            name: name.into(),
            read,
        };
        self.0.insert(name.into(), value);
    }

    pub(crate) fn get(&self, name: &str) -> Result<AppValue, String> {
        self.0.get(name).cloned().ok_or_else(|| {
            let known: Vec<_> = self.0.keys().map(String::as_str).collect();
            let known = if known.is_empty() {
                "none".into()
            } else {
                known.join(", ")
            };
            format!(
                "the application has registered no value {}; it has: {known}",
                excerpt(name)
            )
        })
    }
}

/// One request, as the limits file sees it.
#[derive(Clone, Copy)]
pub(crate) struct Facts<'a> {
    pub(crate) head: &'a Head,
    pub(crate) client: &'a ClientAddress,
    /// It stands in for the server and the application, if the request is only being explained.
    pub(crate) supposed: Option<&'a Supposition>,
}

#[derive(Default)]
pub(crate) struct Supposition {
    pub(crate) address: Option<IpAddr>,
    pub(crate) app_values: BTreeMap<String, String>,
}

impl<'a> Facts<'a> {
    #[inline]
    pub(crate) fn new(head: &'a Head, client: &'a ClientAddress) -> Self {
        Self {
            head,
            client,
            supposed: None,
        }
    }

    pub(crate) fn req(&self) -> &'a Parts {
        &self.head.parts
    }

    /// A request that is only being explained need not have one.
    pub(crate) fn address(&self) -> Result<Option<IpAddr>, Unidentified> {
        match self.supposed {
            Some(supposed) => Ok(supposed.address),
            None => self.head.address(self.client).map(Some),
        }
    }

    /// The method that picks the handler: in upper case, and `GET` for `HEAD`.
    pub(crate) fn method(&self) -> Cow<'a, [u8]> {
        let sent = self.req().method.as_str();
        if sent.eq_ignore_ascii_case(Method::HEAD.as_str()) {
            b"GET".into()
        } else if sent.bytes().any(|byte| byte.is_ascii_lowercase()) {
            sent.as_bytes().to_ascii_uppercase().into()
        } else {
            sent.as_bytes().into()
        }
    }

    pub(crate) fn query(&self) -> form_urlencoded::Parse<'a> {
        form_urlencoded::parse(self.req().uri.query().unwrap_or("").as_bytes())
    }

    /// A number is shown to `f` in decimal, so it is the same value as that text.
    pub(crate) fn with_app<T>(
        &self,
        value: &AppValue,
        f: impl FnOnce(&[u8]) -> T,
    ) -> Result<Option<T>, Unidentified> {
        unless_address_failed(|| match (self.supposed, &value.read) {
            (Some(supposed), _) => supposed
                .app_values
                .get(&*value.name)
                .map(|text| f(text.as_bytes())),
            (None, Read::Text(read)) => read(self.req()).map(|text| f(text.as_bytes())),
            (None, Read::Number(read)) => {
                read(self.req()).map(|number| f(itoa::Buffer::new().format(number).as_bytes()))
            }
        })
    }
}
