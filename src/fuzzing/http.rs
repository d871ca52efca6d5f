//! Plays a client's bytes to the dashboard's reader of requests.

use std::io::Read;

use crate::dashboard::http::{Guard, MAX_CAPTURE, MAX_HEAD, Route, Status, read_request};

/// No input holds this, since it is longer than a request may be.
const UNGUESSABLE: [u8; MAX_HEAD] = [b'x'; MAX_HEAD];

/// The verdict must not depend on how the bytes arrive, nobody may pass without the token, and a refusal must be HTTP.
pub fn http(bytes: &[u8]) {
    let guard = |is_loopback, token: Option<&[u8]>| Guard {
        is_loopback,
        host_names: vec!["dashboard.test".to_owned()],
        token: token.map(Vec::from),
    };
    for guard in [guard(true, None), guard(false, Some(b"secret"))] {
        let whole = verdict(bytes, &guard);
        assert!(whole.is_some() || bytes.len() < MAX_HEAD);
        for length in [bytes.len() / 2, bytes.len().saturating_sub(1)] {
            let early = verdict(&bytes[..length], &guard);
            assert!(early.is_none() || early == whole);
        }
    }
    assert!(!matches!(verdict(bytes, &guard(false, Some(&UNGUESSABLE))), Some(Ok(_))));
}

fn verdict(bytes: &[u8], guard: &Guard) -> Option<Result<Route, Status>> {
    let refusal = match read_request(bytes, guard)? {
        Ok(request) => {
            assert!(!matches!(&request.route, Route::Timeline(timeline) if timeline.duration > MAX_CAPTURE));
            return Some(Ok(request.route));
        }
        Err(refusal) => refusal,
    };
    let status = refusal.status;
    let mut sent = Vec::new();
    refusal.into_bytes().read_to_end(&mut sent).unwrap();
    let mut headers = [httparse::EMPTY_HEADER; 16];
    let mut head = httparse::Response::new(&mut headers);
    let body = sent.len() - head.parse(&sent).unwrap().unwrap();
    let length = head.headers.iter().find(|header| header.name == "Content-Length").unwrap();
    assert_eq!(length.value, body.to_string().as_bytes());
    assert!(head.code.unwrap() >= 400);
    Some(Err(status))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_seeds_are_admitted_and_no_change_to_them_panics() {
        let guard = Guard { is_loopback: true, host_names: Vec::new(), token: Some(b"secret".to_vec()) };
        let mut random = fastrand::Rng::with_seed(0);
        for seed in [
            &include_bytes!("../../fuzz/seeds/http/capture")[..],
            include_bytes!("../../fuzz/seeds/http/scrape"),
        ] {
            assert!(matches!(verdict(seed, &guard), Some(Ok(_))));
            for _ in 0..300 {
                let mut changed = seed.to_vec();
                changed[random.usize(..seed.len())] = b"\r\n :9[\xff"[random.usize(..7)];
                http(&changed);
            }
        }
    }
}
