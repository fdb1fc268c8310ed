//! What a server leaves on the requests that it has received.

use std::any::{TypeId, type_name};
use std::net::{IpAddr, SocketAddr};

use http::header::HOST;
use http::{Extensions, Request, Version};

use super::request_body::RequestBody;

#[cfg(feature = "axum")]
use axum::extract::{
    OriginalUri,
    connect_info::{ConnectInfo, MockConnectInfo},
};
#[cfg(feature = "tonic")]
use tonic::transport::server::TcpConnectInfo;

/// The address of the socket's other end.
#[inline]
pub(super) fn peer(extensions: &Extensions) -> Option<IpAddr> {
    let peer = None;
    #[cfg(feature = "axum")]
    let peer = peer.or_else(|| Some(extensions.get::<ConnectInfo<SocketAddr>>()?.ip()));
    #[cfg(feature = "tonic")]
    let peer = peer.or_else(|| Some(extensions.get::<TcpConnectInfo>()?.remote_addr?.ip()));
    #[cfg(feature = "axum")]
    let peer = peer.or_else(|| Some(extensions.get::<MockConnectInfo<SocketAddr>>()?.0.ip()));
    let peer = peer.or_else(|| Some(extensions.get::<SocketAddr>()?.ip()));
    #[cfg(feature = "tonic")]
    let peer = peer.or_else(|| peer_of_own_tls(extensions));
    peer
}

/// A TLS stream that the user has accepted has a type of its own. Only tonic knows whether this build
/// has that type, and naming it here would bring rustls into every build.
#[cfg(feature = "tonic")]
fn peer_of_own_tls(extensions: &Extensions) -> Option<IpAddr> {
    // This spares a client's call the copy.
    if extensions.is_empty() || extensions.get::<tonic::GrpcMethod>().is_some() {
        return None;
    }
    let req = tonic::Request::from_parts(Default::default(), extensions.clone(), ());
    Some(req.remote_addr()?.ip())
}

/// Whether a server has received the request. A client's own request has the same
/// types as one that is served, so it counts as a client's unless there is evidence.
///
/// Bodies are known by name, because depending on hyper or axum for this would burden every user.
#[inline]
pub(crate) fn was_received<B: 'static>(req: &Request<B>) -> bool {
    if TypeId::of::<B>() == TypeId::of::<RequestBody>() || is_or_wraps::<B>("hyper::body::") {
        return true;
    }
    #[cfg(feature = "axum")]
    if req.extensions().get::<OriginalUri>().is_some() {
        return true;
    }
    #[cfg(all(unix, feature = "tonic"))]
    if req
        .extensions()
        .get::<tonic::transport::server::UdsConnectInfo>()
        .is_some()
    {
        return true;
    }

    // A client may use axum's body too. But it names the server in the URI and leaves the version alone.
    let is_as_on_the_wire = || match req.version() {
        Version::HTTP_2 => true,
        _ => req.uri().scheme().is_none() && req.headers().contains_key(HOST),
    };
    (is_or_wraps::<B>("axum_core::body::") && is_as_on_the_wire())
        || peer(req.extensions()).is_some()
}

/// The compiler works this out for a type without parameters, which it cannot do with `contains` alone.
#[inline(always)]
fn is_or_wraps<B>(module: &str) -> bool {
    let name = type_name::<B>();
    name.starts_with(module) || (name.ends_with('>') && name.contains(module))
}
