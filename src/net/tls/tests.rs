use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::net::{TcpListener, TcpStream};

use socket2::{Domain, Socket, Type};

use super::*;
use crate::base::settings::Environment;

struct End {
    session: TlsSession,
    socket: Socket,
}

impl End {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let (first, second) = bytes.split_at_mut(bytes.len() / 3);
        self.session.read(&self.socket, &mut [IoSliceMut::new(first), IoSliceMut::new(second)])
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (first, second) = bytes.split_at(bytes.len() / 3);
        self.session.write(&self.socket, &[IoSlice::new(first), IoSlice::new(second)])
    }
}

/// A dialler and a listener, after as much of a handshake as they can have. Each letter stands for a token.
fn pair(letters: [&str; 2]) -> [End; 2] {
    let [dialler, listener] = letters.map(|letter| {
        let mut env = Environment::default();
        env.set("KVSCOPE_TLS", "1");
        env.set("KVSCOPE_TOKEN", &letter.repeat(32));
        Tls::new(&env.tls().unwrap().unwrap()).unwrap()
    });
    let (near, far) = Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None).unwrap();
    near.set_send_buffer_size(30_000).unwrap();
    let mut ends = [
        End { session: dialler.dial().unwrap(), socket: near },
        End { session: listener.accept().unwrap(), socket: far },
    ];
    assert_eq!(ends[0].write(b"early").unwrap_err().kind(), ErrorKind::WouldBlock);
    for turn in [1, 0, 1] {
        ends[turn].read(&mut [0]).unwrap_err();
    }
    ends
}

fn or_nothing(outcome: io::Result<usize>) -> usize {
    outcome.inspect_err(|error| assert_eq!(error.kind(), ErrorKind::WouldBlock, "{error}")).unwrap_or(0)
}

#[test]
fn what_counts_as_written_can_be_read_through_a_full_socket_and_new_keys() {
    let [mut near, mut far] = pair(["a", "a"]);
    let mut random = fastrand::Rng::with_seed(1);
    let mut sent = vec![0; 3 << 20];
    random.fill(&mut sent);
    let mut received = vec![0; sent.len() + 1];
    let mut written = 0;
    let mut read = 0;
    let mut size = || 1 + (random.usize(..400_000) >> random.u32(..16));
    for turn in 0..10_000 {
        if written < sent.len() {
            written += or_nothing(near.write(&sent[written..sent.len().min(written + size())]));
        }
        let room = size().min(received.len() - read);
        let count = or_nothing(far.read(&mut received[read..read + room]));
        read += count;
        // A link takes a short read to mean that no more will come without an event.
        assert!(count == room || read >= written);
        if turn % 50 == 0 && written < sent.len() {
            near.session.refresh_keys();
        }
    }
    assert!(received[..read] == sent);
    drop(near);
    assert_eq!(far.read(&mut [0]).unwrap(), 0);
}

#[test]
fn both_ends_name_a_wrong_token() {
    let [dialler, listener] = pair(["a", "b"]).map(|mut end| end.write(b"secret").unwrap_err().to_string());
    assert!(dialler.starts_with("its KVSCOPE_TOKEN differs from the one set here"), "{dialler}");
    assert!(listener.starts_with("it does not accept the KVSCOPE_TOKEN"), "{listener}");
}

#[test]
fn no_altered_byte_of_a_record_is_delivered() {
    const TEXT: &[u8] = b"gradient";
    // The header's two bytes for the version carry nothing, and a longer length waits for more.
    for at in [0].into_iter().chain(5..5 + TEXT.len() + 17) {
        let [mut near, far] = pair(["a", "a"]);
        near.write(TEXT).unwrap();
        let mut record = [0; 5 + TEXT.len() + 17];
        (&far.socket).read_exact(&mut record).unwrap();
        record[at] ^= 0x40;
        (&near.socket).write_all(&record).unwrap();
        let [received, sent] = [far, near].map(|mut end| end.read(&mut [0; 8]).unwrap_err().to_string());
        assert!(received.starts_with("a TLS record from it was altered"), "byte {at}: {received}");
        assert!(sent.starts_with("a TLS record to it was altered"), "byte {at}: {sent}");
    }
}

#[test]
fn an_agent_accepts_only_its_own_launcher_and_can_read_while_it_writes() {
    let acceptor = TlsAcceptor::new().unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let call = || TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let sent = vec![7; 12 << 20];
    std::thread::scope(|scope| {
        scope.spawn(|| {
            assert!(acceptor.accept(listener.accept().unwrap().0).is_err());
            let echo = acceptor.accept(listener.accept().unwrap().0).unwrap();
            io::copy(&mut echo.clone().take(sent.len() as u64), &mut { echo }).unwrap();
        });
        let refusal = BlockingTls::connect(call(), &TlsAcceptor::new().unwrap().certificate).err().unwrap();
        assert!(refusal.to_string().starts_with("its certificate is not the launcher's"), "{refusal}");

        let mut reader = BlockingTls::connect(call(), &acceptor.certificate).unwrap();
        let mut writer = reader.clone();
        let sent = &sent;
        scope.spawn(move || writer.write_all(sent).unwrap());
        let mut received = Vec::new();
        reader.read_to_end(&mut received).unwrap();
        assert!(&received == sent);
    });
}
