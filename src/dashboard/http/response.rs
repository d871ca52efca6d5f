//! A response, and the bytes that `server` sends for it.

use std::fmt::{Display, Write};
use std::fs::File;
use std::io::{self, Cursor, Read};

/// The page may use its own script and ask its own server, and nothing else. No other site may frame or embed it.
const FIXED_HEADERS: &str = "Connection: close\r\n\
    Cache-Control: no-store\r\n\
    Content-Security-Policy: default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'unsafe-inline'; \
    img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'\r\n\
    Cross-Origin-Resource-Policy: same-origin\r\n\
    Referrer-Policy: same-origin\r\n\
    X-Content-Type-Options: nosniff\r\n";
const MAX_HEADER_VALUE: usize = 500;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Status {
    Ok = 200,
    BadRequest = 400,
    Unauthorized = 401,
    Forbidden = 403,
    NotFound = 404,
    MethodNotAllowed = 405,
    RequestTimeout = 408,
    Conflict = 409,
    ContentTooLarge = 413,
    HeadersTooLarge = 431,
    Unavailable = 503,
}

pub struct Response {
    pub status: Status,
    /// Whole lines.
    headers: String,
    length: u64,
    body: Box<dyn Read + Send>,
}

impl Status {
    fn reason(self) -> &'static str {
        match self {
            Self::Ok => "OK",
            Self::BadRequest => "Bad Request",
            Self::Unauthorized => "Unauthorized",
            Self::Forbidden => "Forbidden",
            Self::NotFound => "Not Found",
            Self::MethodNotAllowed => "Method Not Allowed",
            Self::RequestTimeout => "Request Timeout",
            Self::Conflict => "Conflict",
            Self::ContentTooLarge => "Content Too Large",
            Self::HeadersTooLarge => "Request Header Fields Too Large",
            Self::Unavailable => "Service Unavailable",
        }
    }
}

impl Response {
    pub fn text(content_type: &str, text: String) -> Self {
        let length = text.len() as u64;
        let response =
            Self { status: Status::Ok, headers: String::new(), length, body: Box::new(Cursor::new(text)) };
        response.with_header("Content-Type", &format!("{content_type}; charset=utf-8"))
    }

    /// Says why, in plain text.
    pub fn error(status: Status, cause: impl Display) -> Self {
        Self { status, ..Self::text("text/plain", format!("{cause}\n")) }
    }

    /// A file for the client to save under `name`.
    pub fn download(name: &str, file: File) -> io::Result<Self> {
        let length = file.metadata()?.len();
        Ok(Self { status: Status::Ok, headers: String::new(), length, body: Box::new(file) }
            .with_header("Content-Type", "application/octet-stream")
            .with_header("Content-Disposition", &format!("attachment; filename=\"{name}\"")))
    }

    /// A long value is cut short, and whatever is not printable ASCII becomes `?`.
    pub fn with_header(mut self, name: &str, value: &str) -> Self {
        let printable = |letter| if matches!(letter, ' '..='~') { letter } else { '?' };
        let value: String = value.chars().take(MAX_HEADER_VALUE).map(printable).collect();
        write!(self.headers, "{name}: {value}\r\n").ok();
        self
    }

    /// The answer to HEAD.
    pub fn without_body(self) -> Self {
        Self { body: Box::new(io::empty()), ..self }
    }

    pub fn into_bytes(self) -> Box<dyn Read + Send> {
        let Self { status, headers, length, body } = self;
        let head = format!(
            "HTTP/1.1 {} {}\r\n{headers}Content-Length: {length}\r\n{FIXED_HEADERS}\r\n",
            status as u16,
            status.reason()
        );
        Box::new(Cursor::new(head).chain(body))
    }
}
