//! What the bytes of a request ask for, or why they are refused. This is all of the dashboard that a client's bytes reach.

use std::time::Duration;

use super::guard::Guard;
use super::response::{Response, Status};

/// Of the request line and the headers. A browser also sends the cookies of other programs on this host.
pub const MAX_HEAD: usize = 16 << 10;
const MAX_HEADERS: usize = 64;
const USUAL_CAPTURE: Duration = Duration::from_secs(5);
pub const MAX_CAPTURE: Duration = Duration::from_secs(60);

#[derive(Debug, PartialEq)]
pub struct Request {
    pub route: Route,
    /// Whether only the response's head is wanted.
    pub is_head: bool,
}

#[derive(Debug, PartialEq)]
pub enum Route {
    Page,
    /// The part of the page that changes.
    Content,
    Script,
    Metrics,
    Timeline(TimelineRequest),
}

#[derive(Debug, PartialEq)]
pub struct TimelineRequest {
    /// Its extension chooses the format.
    pub file_name: &'static str,
    pub duration: Duration,
}

/// Takes all that a client has sent so far. `None` means that more is needed, which is never so at [`MAX_HEAD`] bytes.
pub fn read_request(bytes: &[u8], guard: &Guard) -> Option<Result<Request, Response>> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut head = httparse::Request::new(&mut headers);
    let refusal = match head.parse(&bytes[..bytes.len().min(MAX_HEAD)]) {
        Ok(httparse::Status::Complete(_)) => return Some(admit(&head, guard)),
        Ok(httparse::Status::Partial) if bytes.len() < MAX_HEAD => return None,
        Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => Response::error(
            Status::HeadersTooLarge,
            format!("a request may have {MAX_HEAD} bytes and {MAX_HEADERS} headers"),
        ),
        Err(cause) => Response::error(Status::BadRequest, format!("this is not HTTP/1: {cause}")),
    };
    Some(Err(refusal))
}

fn admit(head: &httparse::Request, guard: &Guard) -> Result<Request, Response> {
    let header = |name| only_header(head.headers, name);
    let host =
        header("Host")?.ok_or_else(|| Response::error(Status::BadRequest, "the request has no Host"))?;
    guard.check_host(host)?;
    guard.check_origin(header("Origin")?, host)?;
    guard.check_token(header("Authorization")?)?;
    if header("Transfer-Encoding")?.is_some() || header("Content-Length")?.is_some_and(|length| length != "0")
    {
        return Err(Response::error(Status::ContentTooLarge, "a request may not have a body"));
    }
    let route = route(head.path.unwrap_or_default())?;
    // A link or an image on another site can make a browser GET without saying from where.
    let allowed = if matches!(route, Route::Timeline(_)) { &["POST"][..] } else { &["GET", "HEAD"] };
    let method = head.method.unwrap_or_default();
    if !allowed.contains(&method) {
        let refusal = Response::error(Status::MethodNotAllowed, format!("use {} here", allowed[0]));
        return Err(refusal.with_header("Allow", &allowed.join(", ")));
    }
    Ok(Request { route, is_head: method == "HEAD" })
}

/// A header that comes twice is refused, since a proxy may have read the other one.
fn only_header<'a>(headers: &[httparse::Header<'a>], name: &str) -> Result<Option<&'a str>, Response> {
    let mut values = headers.iter().filter(|header| header.name.eq_ignore_ascii_case(name));
    let value = values.next().map(|header| str::from_utf8(header.value.trim_ascii())).transpose();
    match (value, values.next()) {
        (Ok(value), None) => Ok(value),
        _ => {
            Err(Response::error(Status::BadRequest, format!("the header {name} is repeated, or is not text")))
        }
    }
}

fn route(target: &str) -> Result<Route, Response> {
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let timeline = |file_name| Ok(Route::Timeline(TimelineRequest { file_name, duration: duration(query)? }));
    match path {
        "/" => Ok(Route::Page),
        "/content" => Ok(Route::Content),
        "/dashboard.js" => Ok(Route::Script),
        "/metrics" => Ok(Route::Metrics),
        "/timeline.json" => timeline("timeline.json"),
        "/timeline.pftrace" => timeline("timeline.pftrace"),
        _ => Err(Response::error(Status::NotFound, "there is nothing here; try / or /metrics")),
    }
}

fn duration(query: &str) -> Result<Duration, Response> {
    if query.is_empty() {
        return Ok(USUAL_CAPTURE);
    }
    let seconds = query.strip_prefix("seconds=").and_then(|seconds| seconds.parse().ok());
    let duration = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|duration| !duration.is_zero() && *duration <= MAX_CAPTURE).ok_or_else(|| {
        let most = MAX_CAPTURE.as_secs();
        Response::error(Status::BadRequest, format!("expected seconds=N, above 0 and at most {most}"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn status(guard: &Guard, line: &str, headers: &str) -> u16 {
        let text = format!("{line} HTTP/1.1\n{headers}\n\n").replace('\n', "\r\n");
        read_request(text.as_bytes(), guard).unwrap().map_or_else(|refusal| refusal.status as u16, |_| 200)
    }

    fn on_loopback() -> Guard {
        Guard { is_loopback: true, host_names: vec!["proxy.test".to_owned()], token: None }
    }

    #[test]
    fn only_its_own_names_reach_it() {
        let status = |guard, host| status(guard, "GET /", &format!("Host: {host}"));
        let local = on_loopback();
        let public = Guard { is_loopback: false, ..on_loopback() };
        for host in ["localhost", "LocalHost:1", "127.0.0.1:80", "[::1]", "[::1]:80", "proxy.test:443"] {
            assert_eq!([&local, &public].map(|guard| status(guard, host)), [200, 200], "{host}");
        }
        for host in ["192.0.2.1", "[2001:db8::1]:80"] {
            assert_eq!([&local, &public].map(|guard| status(guard, host)), [403, 200], "{host}");
        }
        for host in ["", "other.test", "localhost.other.test", "127.0.0.1.test:80", "localhost:80@other.test"]
        {
            assert_eq!([&local, &public].map(|guard| status(guard, host)), [403, 403], "{host}");
        }
    }

    #[test]
    fn only_its_own_page_may_ask() {
        let from = |origin| {
            status(&on_loopback(), "POST /timeline.json", &format!("Host: localhost:80\nOrigin: {origin}"))
        };
        assert_eq!(["http://localhost:80", "https://localhost:80"].map(from), [200; 2]);
        assert_eq!(["null", "http://localhost:81", "http://other.test", "localhost:80"].map(from), [403; 4]);
    }

    #[test]
    fn the_token_is_a_bearer_token_or_a_password() {
        let guard = Guard { token: Some(b"a:b".to_vec()), ..on_loopback() };
        let with = |value| status(&guard, "GET /", &format!("Host: localhost\nAuthorization: {value}"));
        // These are "me:a:b" and ":a:b", and then "a:b".
        assert_eq!(["Bearer a:b", "bearer  a:b", "Basic bWU6YTpi", "Basic OmE6Yg=="].map(with), [200; 4]);
        assert_eq!(
            ["Basic YTpi", "Bearer a", "Bearer a:bc", "Bearer", "a:b", "Other bWU6YTpi"].map(with),
            [401; 6]
        );
        assert_eq!(status(&guard, "GET /missing", "Host: localhost"), 401);
    }

    #[test]
    fn what_is_malformed_or_too_large_is_refused() {
        let many = "A: b\n".repeat(MAX_HEADERS) + "Host: localhost";
        let long = format!("Host: localhost\nA: {}", "b".repeat(MAX_HEAD));
        let cases = [
            ("GET /", "Accept: */*", 400),
            ("GET /", "Host: localhost\nhost: localhost", 400),
            ("GET / /", "Host: localhost", 400),
            ("GET /", &many, 431),
            ("GET /", &long, 431),
            ("GET /../Cargo.toml", "Host: localhost", 404),
            ("GET /timeline.json", "Host: localhost", 405),
            ("POST /metrics", "Host: localhost", 405),
            ("POST /timeline.json", "Host: localhost\nContent-Length: 1", 413),
            ("POST /timeline.json", "Host: localhost\nTransfer-Encoding: chunked", 413),
            ("POST /timeline.json?seconds=60", "Host: localhost\nContent-Length: 0", 200),
            ("POST /timeline.json?seconds=61", "Host: localhost", 400),
            ("POST /timeline.json?seconds=0", "Host: localhost", 400),
            ("POST /timeline.json?seconds=NaN", "Host: localhost", 400),
        ];
        for (line, headers, expected) in cases {
            assert_eq!(status(&on_loopback(), line, headers), expected, "{line} {headers:.40}");
        }
    }
}
