//! Sending each request to gRPC, the metrics or a profile, if its caller may have that.

use std::sync::{Arc, atomic::Ordering};

use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use hyper::{
    Method, Request, StatusCode, Version,
    body::Incoming,
    header::{CONTENT_TYPE, HeaderValue, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS},
};
use tonic::{Code, Status, service::Routes};
use tower::ServiceExt;

use super::{
    State,
    access::{Caller, Rights},
    metrics, outbox, profile,
};

const METRICS: &str = "text/plain; version=0.0.4; charset=utf-8";

#[derive(Clone)]
pub struct Site {
    pub grpc: Routes,
    pub state: Arc<State>,
}

/// A web page can make a browser send neither this version in the clear nor this type.
pub fn is_grpc<B>(request: &Request<B>) -> bool {
    request.version() == Version::HTTP_2
        && request
            .headers()
            .get(CONTENT_TYPE)
            .is_some_and(|it| it.as_bytes().starts_with(b"application/grpc"))
}

fn plain(status: &Status) -> Response {
    let code = match status.code() {
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::InvalidArgument => StatusCode::BAD_REQUEST,
        Code::Unimplemented => StatusCode::METHOD_NOT_ALLOWED,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    };
    let mut response =
        (code, [(X_CONTENT_TYPE_OPTIONS, "nosniff")], format!("{}\n", status.message())).into_response();
    if code == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response
}

impl Site {
    pub fn count_refusal(&self) {
        self.state.refusals.fetch_add(1, Ordering::Relaxed);
    }

    pub fn refuse(&self, in_grpc: bool, status: Status) -> Response {
        self.count_refusal();
        if in_grpc { status.into_http() } else { plain(&status) }
    }

    pub async fn answer(self, caller: Caller, mut request: Request<Incoming>) -> Response {
        let in_grpc = is_grpc(&request);
        let path = request.uri().path();
        let domain = path.strip_prefix("/debug/pprof/").map(String::from);
        let denial = match caller.rights {
            Rights::Stranger => Some("you have not been admitted"),
            Rights::Scraper { .. } if in_grpc => Some("this is the port of --metrics. gRPC is on --listen"),
            Rights::Scraper { with_profiles: false } if domain.is_some() => {
                Some("profiles need TLS and credentials, so they are served on --listen")
            }
            Rights::User(_) if path == "/metrics" => {
                Some("the metrics cover every user's processes, so they are for root")
            }
            _ => None,
        };
        if let Some(why) = denial {
            return self.refuse(in_grpc, Status::permission_denied(why));
        } else if in_grpc {
            request.extensions_mut().insert(caller);
            let Ok(response) = self.grpc.oneshot(request).await;
            return response.map(Body::new);
        } else if ![Method::GET, Method::HEAD].contains(request.method()) {
            return plain(&Status::unimplemented("use GET, or gRPC over HTTP/2"));
        } else if domain.is_none() && path != "/metrics" {
            return plain(&Status::not_found("memtraced serves /metrics and /debug/pprof/DOMAIN"));
        }

        let kind = if domain.is_some() { "application/octet-stream" } else { METRICS };
        let state = self.state.clone();
        let user = caller.user();
        let query = request.uri().query().unwrap_or("").to_owned();
        let write = move || match domain {
            Some(domain) => profile::write(&state.tracer, user, &domain, &query),
            None => metrics::write(&state),
        };
        match self.state.outboxes.send(&caller, move || write().map(|bytes| outbox::chunks(&bytes))).await {
            Ok(pieces) => ([(CONTENT_TYPE, kind)], Body::from_stream(pieces)).into_response(),
            Err(status) => plain(&status),
        }
    }
}
