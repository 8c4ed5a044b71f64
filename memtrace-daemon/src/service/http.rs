//! Routing each request to gRPC, the metrics, the health check or a profile, if its caller may have that.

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
    access::{Caller, Profiles, Rights},
    metrics, outbox, profile,
};

#[derive(Clone)]
pub struct Router {
    pub grpc: Routes,
    pub state: Arc<State>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Protocol {
    Grpc,
    PlainHttp,
}

impl Protocol {
    /// gRPC needs both HTTP/2 and its own content type. A web page can make a browser send neither HTTP/2 without TLS
    /// nor that type, so it can't call the methods.
    pub fn of<B>(request: &Request<B>) -> Self {
        let content_type = request.headers().get(CONTENT_TYPE);
        let has_grpc_type = content_type.is_some_and(|it| it.as_bytes().starts_with(b"application/grpc"));
        if request.version() == Version::HTTP_2 && has_grpc_type { Self::Grpc } else { Self::PlainHttp }
    }
}

/// What a request asks for.
enum Route {
    Grpc,
    Metrics,
    Health,
    Profile { domain: String, query: String },
    Unknown,
}

impl Route {
    fn of<B>(request: &Request<B>) -> Self {
        let uri = request.uri();
        if Protocol::of(request) == Protocol::Grpc {
            Self::Grpc
        } else if let Some(domain) = uri.path().strip_prefix("/debug/pprof/") {
            Self::Profile { domain: domain.into(), query: uri.query().unwrap_or_default().into() }
        } else if uri.path() == "/metrics" {
            Self::Metrics
        } else if uri.path() == "/healthz" {
            Self::Health
        } else {
            Self::Unknown
        }
    }

    /// The error tells the client why it is denied. Each gRPC method also checks for itself.
    fn authorize(&self, rights: Rights) -> Result<(), &'static str> {
        match (rights, self) {
            (Rights::Unauthenticated, _) => Err("you have not been admitted"),
            (Rights::Scraper(_), Self::Grpc) => Err("this is the port of --metrics. gRPC is on --listen"),
            (Rights::Scraper(Profiles::Refused), Self::Profile { .. }) => {
                Err("profiles need TLS and credentials, so they are served on --listen")
            }
            (Rights::User(_), Self::Metrics) => {
                Err("the metrics cover every user's processes, so they are for root")
            }
            _ => Ok(()),
        }
    }
}

/// The plain HTTP response for an error.
fn error_response(status: &Status) -> Response {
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

impl Router {
    pub fn count_refusal(&self) {
        self.state.refusals.fetch_add(1, Ordering::Relaxed);
    }

    pub fn refuse(&self, protocol: Protocol, status: Status) -> Response {
        self.count_refusal();
        match protocol {
            Protocol::Grpc => status.into_http(),
            Protocol::PlainHttp => error_response(&status),
        }
    }

    pub async fn answer(self, caller: Caller, mut request: Request<Incoming>) -> Response {
        let route = Route::of(&request);
        if let Err(why) = route.authorize(caller.rights) {
            return self.refuse(Protocol::of(&request), Status::permission_denied(why));
        }
        let state = self.state.clone();
        match route {
            Route::Grpc => {
                request.extensions_mut().insert(caller);
                let Ok(response) = self.grpc.oneshot(request).await;
                response.map(Body::new)
            }
            _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
                error_response(&Status::unimplemented("use GET, or gRPC over HTTP/2"))
            }
            Route::Metrics => self.send(&caller, metrics::CONTENT_TYPE, move || metrics::write(&state)).await,
            Route::Health if state.tracer.health().is_working() => "ok\n".into_response(),
            Route::Health => (StatusCode::SERVICE_UNAVAILABLE, "the books stand still\n").into_response(),
            Route::Profile { domain, query } => {
                let user = caller.user();
                let write = move || profile::write(&state.tracer, user, &domain, &query);
                self.send(&caller, "application/octet-stream", write).await
            }
            Route::Unknown => error_response(&Status::not_found(
                "memtraced serves /metrics, /healthz and /debug/pprof/DOMAIN",
            )),
        }
    }

    /// Responds with the bytes from `write`, which may block.
    async fn send(
        &self,
        caller: &Caller,
        content_type: &'static str,
        write: impl FnOnce() -> Result<Vec<u8>, Status> + Send + 'static,
    ) -> Response {
        match self.state.outboxes.send(caller, move || write().map(|bytes| outbox::chunks(&bytes))).await {
            Ok(pieces) => ([(CONTENT_TYPE, content_type)], Body::from_stream(pieces)).into_response(),
            Err(status) => error_response(&status),
        }
    }
}
