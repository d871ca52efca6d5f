//! The dashboard's HTTP/1.1, with one request on each connection.
//!
//! `request` turns a client's bytes into a route or a refusal, with the checks of `guard`. Neither does any I/O.
//! `server` owns the sockets and their deadlines, and sends each `response`.

mod guard;
mod request;
mod response;
mod server;

pub use self::guard::Guard;
#[cfg(any(test, fuzzing))]
pub use self::request::{MAX_CAPTURE, MAX_HEAD, read_request};
pub use self::request::{Route, TimelineRequest};
pub use self::response::{Response, Status};
pub use self::server::{Answer, Server};
