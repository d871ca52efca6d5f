//! The listener and its connections, on one thread. Every state of a connection but the wait for a capture has a
//! deadline, so a client that is slow or silent holds up nobody else.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Token};

use super::guard::Guard;
use super::request::{MAX_HEAD, Request, Route, read_request};
use super::response::{Response, Status};
use crate::base::{Error, Result};

const MAX_CONNECTIONS: usize = 64;
/// Fewer than the connections, so that a flood cannot push out a newcomer before its request has been looked for.
const ACCEPTS_PER_TURN: usize = 16;
const REQUEST_TIME: Duration = Duration::from_secs(5);
/// A client may fall this far behind the least rate, in bytes per second, at which it must take its response.
const SEND_TIME: Duration = Duration::from_secs(10);
const LEAST_RATE: f64 = 50e3;
const LINGER_TIME: Duration = Duration::from_secs(1);
/// How often the deadlines, the capture and the order to stop are looked at.
const TICK: Duration = Duration::from_millis(100);

pub enum Answer {
    Now(Response),
    /// It runs on a thread of its own, one at a time, and should end soon once its flag is set.
    Capture(Box<dyn FnOnce(&AtomicBool) -> Response + Send>),
}

pub struct Server {
    listener: TcpListener,
    poll: Poll,
    guard: Guard,
    /// The oldest first.
    connections: Vec<Connection>,
}

struct Connection {
    stream: TcpStream,
    state: State,
    deadline: Instant,
    /// Whether it is making a capture or sending one. That is so of one at most, which bounds the disk that they use.
    has_capture: bool,
}

enum State {
    Receiving(Vec<u8>),
    Capturing(Capture),
    Sending(BufReader<Box<dyn Read + Send>>),
    /// To close with unread input would reset the connection, and the client might lose the response.
    Lingering,
    Closed,
}

/// Dropping it stops the capture, and waits until its files are gone.
struct Capture {
    thread: Option<JoinHandle<Response>>,
    stop: Arc<AtomicBool>,
}

impl Server {
    pub fn bind(address: SocketAddr, guard: Guard) -> io::Result<Self> {
        let mut listener = TcpListener::bind(address)?;
        let poll = Poll::new()?;
        poll.registry().register(&mut listener, Token(0), Interest::READABLE)?;
        Ok(Self { listener, poll, guard, connections: Vec::new() })
    }

    pub fn address(&self) -> Result<SocketAddr> {
        self.listener.local_addr().map_err(Error::new)
    }

    /// Serves until `stop` is set. There are so few connections that any event has all of them looked at.
    pub fn run(mut self, answer: impl Fn(Route) -> Answer, stop: &AtomicBool) -> Result<()> {
        let mut events = Events::with_capacity(MAX_CONNECTIONS);
        while !stop.load(Ordering::Relaxed) {
            let timeout = if self.accept() == ACCEPTS_PER_TURN { Duration::ZERO } else { TICK };
            let mut is_capturing = self.connections.iter().any(|connection| connection.has_capture);
            for connection in &mut self.connections {
                connection.advance(&self.guard, |route| match answer(route) {
                    Answer::Capture(_) if is_capturing => {
                        Answer::Now(Response::error(Status::Conflict, "another capture is under way"))
                    }
                    answer => answer,
                });
                is_capturing |= connection.has_capture;
            }
            self.connections.retain(|connection| !matches!(connection.state, State::Closed));
            match self.poll.poll(&mut events, Some(timeout)) {
                Err(cause) if cause.kind() != ErrorKind::Interrupted => return Err(Error::new(cause)),
                _ => {}
            }
        }
        Ok(())
    }

    /// Returns how many have come. At the limit, each takes the place of the oldest that is not being served.
    fn accept(&mut self) -> usize {
        for count in 0..ACCEPTS_PER_TURN {
            let Ok((mut stream, _)) = self.listener.accept() else { return count };
            if self.connections.len() == MAX_CONNECTIONS {
                let is_idle = |old: &Connection| matches!(old.state, State::Receiving(_) | State::Lingering);
                let Some(oldest) = self.connections.iter().position(is_idle) else { continue };
                self.connections.remove(oldest);
            }
            let interests = Interest::READABLE | Interest::WRITABLE;
            if self.poll.registry().register(&mut stream, Token(0), interests).is_ok() {
                self.connections.push(Connection {
                    stream,
                    state: State::Receiving(Vec::new()),
                    deadline: Instant::now() + REQUEST_TIME,
                    has_capture: false,
                });
            }
        }
        ACCEPTS_PER_TURN
    }
}

impl Connection {
    /// Does all that it can without waiting.
    fn advance(&mut self, guard: &Guard, answer: impl Fn(Route) -> Answer) {
        loop {
            let is_late = Instant::now() > self.deadline;
            let progress = match &mut self.state {
                State::Closed => return,
                State::Receiving(bytes) if is_late && !bytes.is_empty() => {
                    let cause = format!("a request must arrive within {REQUEST_TIME:?}");
                    self.respond(Response::error(Status::RequestTimeout, cause));
                    Ok(())
                }
                State::Capturing(capture) => {
                    capture.take_response(&self.stream).map(|response| self.respond(response))
                }
                _ if is_late => Err(ErrorKind::TimedOut.into()),
                State::Receiving(bytes) => {
                    let request = receive(&self.stream, bytes).map(|()| read_request(bytes, guard));
                    request
                        .map(|request| request.into_iter().for_each(|request| self.serve(request, &answer)))
                }
                State::Sending(response) => {
                    send(&self.stream, response).and_then(|count| self.note_sent(count))
                }
                // One read in a turn, so that a client that keeps sending cannot hold the thread.
                State::Lingering => {
                    receive(&self.stream, &mut Vec::new()).and(Err(ErrorKind::WouldBlock.into()))
                }
            };
            match progress.map_err(|cause| cause.kind()) {
                Ok(()) | Err(ErrorKind::Interrupted) => {}
                Err(ErrorKind::WouldBlock) => return,
                Err(_) => self.state = State::Closed,
            }
        }
    }

    fn serve(&mut self, request: Result<Request, Response>, answer: impl Fn(Route) -> Answer) {
        let response = match request.map(|Request { route, is_head }| (answer(route), is_head)) {
            Ok((Answer::Now(response), true)) => response.without_body(),
            Ok((Answer::Now(response), false)) | Err(response) => response,
            Ok((Answer::Capture(work), _)) => {
                let stop = Arc::new(AtomicBool::new(false));
                let flag = stop.clone();
                match std::thread::Builder::new().spawn(move || work(&flag)) {
                    Ok(thread) => {
                        self.has_capture = true;
                        self.state = State::Capturing(Capture { thread: Some(thread), stop });
                        return;
                    }
                    Err(cause) => {
                        Response::error(Status::Unavailable, format!("cannot start a thread: {cause}"))
                    }
                }
            }
        };
        self.respond(response);
    }

    fn respond(&mut self, response: Response) {
        self.state = State::Sending(BufReader::with_capacity(64 << 10, response.into_bytes()));
        self.deadline = Instant::now() + SEND_TIME;
    }

    /// No bytes means that all have been sent.
    fn note_sent(&mut self, bytes: usize) -> io::Result<()> {
        if bytes > 0 {
            let earned = Duration::from_secs_f64(bytes as f64 / LEAST_RATE);
            self.deadline = (self.deadline + earned).min(Instant::now() + SEND_TIME);
            return Ok(());
        }
        self.state = State::Lingering;
        self.deadline = Instant::now() + LINGER_TIME;
        self.has_capture = false;
        self.stream.shutdown(Shutdown::Write)
    }
}

/// Adds what has arrived. The end of the input is an error.
fn receive(mut stream: &TcpStream, bytes: &mut Vec<u8>) -> io::Result<()> {
    let mut buffer = [0; MAX_HEAD];
    let count = stream.read(&mut buffer[..MAX_HEAD - bytes.len()])?;
    bytes.extend(&buffer[..count]);
    if count == 0 { Err(ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
}

fn send(mut stream: &TcpStream, response: &mut impl BufRead) -> io::Result<usize> {
    let count = stream.write(response.fill_buf()?)?;
    response.consume(count);
    Ok(count)
}

impl Capture {
    /// Would block until it has ended. A client that hangs up ends it early.
    fn take_response(&mut self, client: &TcpStream) -> io::Result<Response> {
        if receive(client, &mut Vec::new()).is_err_and(|cause| cause.kind() != ErrorKind::WouldBlock) {
            self.stop.store(true, Ordering::Relaxed);
        }
        let thread = self.thread.take_if(|thread| thread.is_finished()).ok_or(ErrorKind::WouldBlock)?;
        Ok(thread
            .join()
            .unwrap_or_else(|panic| Response::error(Status::Unavailable, Error::from_panic(&*panic))))
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        drop(self.thread.take().map(JoinHandle::join));
    }
}
