//! Decides who may ask. `request` calls it with the headers that matter.
//!
//! The threat on loopback is a web page in the user's own browser. It can send a request from its own origin, or point
//! its own name at our address (DNS rebinding), so `Origin` and `Host` are checked. Anywhere else the token is needed too.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use sha2::{Digest, Sha256};

use super::response::{Response, Status};

pub struct Guard {
    /// Whether the server listens on loopback, so that no other address is its own.
    pub is_loopback: bool,
    /// The names besides `localhost` by which it may be reached.
    pub host_names: Vec<String>,
    pub token: Option<Vec<u8>>,
}

impl Guard {
    /// Any port will do, since a tunnel may have another.
    pub fn check_host(&self, host: &str) -> Result<(), Response> {
        let is_port = |port: &str| port.bytes().all(|byte| byte.is_ascii_digit());
        let name = host.rsplit_once(':').filter(|(_, port)| is_port(port)).map_or(host, |(name, _)| name);
        let address = match name.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            Some(inside) => inside.parse::<Ipv6Addr>().map(IpAddr::from),
            None => name.parse::<Ipv4Addr>().map(IpAddr::from),
        };
        let mut names = self.host_names.iter().map(String::as_str).chain(["localhost"]);
        let is_ours = match address {
            Ok(address) => !self.is_loopback || address.to_canonical().is_loopback(),
            Err(_) => false,
        };
        if is_ours || names.any(|known| known.eq_ignore_ascii_case(name)) {
            return Ok(());
        }
        let cause = format!("this dashboard is not known as {name:?}; if it should be, give --allow-host");
        Err(Response::error(Status::Forbidden, cause))
    }

    /// The scheme is `https` behind a proxy that adds TLS.
    pub fn check_origin(&self, origin: Option<&str>, host: &str) -> Result<(), Response> {
        let Some(origin) = origin else { return Ok(()) };
        let authority = origin.strip_prefix("http://").or_else(|| origin.strip_prefix("https://"));
        if authority.is_some_and(|authority| authority.eq_ignore_ascii_case(host)) {
            return Ok(());
        }
        Err(Response::error(Status::Forbidden, format!("a page of {origin:?} may not use this dashboard")))
    }

    pub fn check_token(&self, authorization: Option<&str>) -> Result<(), Response> {
        let Some(token) = &self.token else { return Ok(()) };
        let cause = match authorization.and_then(offered_token) {
            // The time of a comparison of digests says nothing about the token.
            Some(offered) if Sha256::digest(&offered) == Sha256::digest(token) => return Ok(()),
            Some(_) => "the token is wrong",
            None => "this dashboard needs its token, as a bearer token or as the password of any user",
        };
        Err(Response::error(Status::Unauthorized, cause)
            .with_header("WWW-Authenticate", "Basic realm=\"kvscope\", charset=\"UTF-8\""))
    }
}

/// A browser can give only a password, and a program more easily gives a bearer token.
fn offered_token(authorization: &str) -> Option<Vec<u8>> {
    let (scheme, credentials) = authorization.split_once(' ')?;
    let credentials = credentials.trim_start();
    if scheme.eq_ignore_ascii_case("bearer") {
        return Some(credentials.into());
    }
    let mut pair = STANDARD.decode(credentials).ok().filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    let colon = pair.iter().position(|&byte| byte == b':')?;
    Some(pair.split_off(colon + 1))
}
