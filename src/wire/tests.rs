use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::base::{Buffer, Pool, Result, ensure, error};
use crate::protocol::{
    Address, BarrierKind, Batch, CallTag, Command, Control, Envelope, Failure, Features, Group, Message,
    NodeId, OptimizerChange, ProfilerCommand, Request, StatsQuery,
};
use crate::tensor::DType;
use crate::trace::{Operation, Recorded};
use crate::transfer::{Chunk, ReadTarget, Source};

const OURS: Hello = Hello::new(Some(9), true, None);
const SERVERS: u32 = 3;

struct Fresh;

impl Placer for Fresh {
    fn place(&mut self, _: Destination, len: usize, _: Option<Signature>) -> Result<ReadTarget> {
        ensure!(len <= 1 << 20, "too large");
        Buffer::zeroed(len).map(ReadTarget::Buffer)
    }
}

fn envelope(id: i32) -> Envelope {
    Envelope {
        is_fused: false,
        id,
        store: 0,
        key: id as u32,
        server: 2,
        operation: Operation::Push,
        dtype: DType::F16,
        priority: 0,
    }
}

fn request(envelope: Envelope, capture: u32, values: &[u8]) -> Message {
    Message::Request(Request::dense(
        envelope,
        capture,
        Chunk::whole(Source::Owned(Buffer::copy_of(values).unwrap())),
    ))
}

fn push(id: i32, values: &[u8]) -> Message {
    request(envelope(id), 0, values)
}

fn as_request(message: &Message) -> &Request {
    let Message::Request(request) = message else { panic!("{message:?}") };
    request
}

/// Everything the encoder writes, when the socket takes `step` bytes at a time.
fn drain(encoder: &mut Encoder, step: usize) -> Vec<u8> {
    let mut stream = Vec::new();
    while encoder.ready_bytes() > 0 {
        let before = stream.len();
        for (slice, _) in encoder.slices() {
            stream.extend_from_slice(&slice[..slice.len().min(step - (stream.len() - before))]);
        }
        encoder.advance(stream.len() - before, &Recorded);
    }
    stream
}

fn encode(hello: Hello, peer_extended: bool, messages: Vec<Message>, step: usize) -> Vec<u8> {
    let mut encoder = Encoder::new(SocketType::Dealer, hello, Addressing::new(SERVERS));
    messages.into_iter().for_each(|message| encoder.push(message));
    encoder.open(Hello { extended: peer_extended, ..OURS });
    drain(&mut encoder, step)
}

fn decode(mut stream: &[u8], step: usize) -> Result<(Option<Hello>, Vec<Message>)> {
    let mut decoder = Decoder::new(true, Addressing::new(SERVERS));
    let mut hello = None;
    let mut messages = Vec::new();
    while !stream.is_empty() {
        let mut count = 0;
        for space in decoder.space()? {
            let len = space.len().min(stream.len()).min(step - count);
            space[..len].copy_from_slice(stream.split_off(..len).unwrap());
            count += len;
        }
        decoder.advance(count);
        while let Some(incoming) = decoder.next(&mut Fresh, 0)? {
            match incoming {
                Incoming::Spliced(_) | Incoming::Receipt(_) => panic!("nothing was spliced"),
                Incoming::Hello(said) => (hello, decoder.is_trusted) = (Some(said), true),
                Incoming::Proof(_) => {}
                Incoming::Message(message, _) => messages.push(message),
            }
        }
    }
    Ok((hello, messages))
}

proptest! {
    #![proptest_config(Config { cases: 64, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    #[test]
    fn messages_survive_any_split(
        sizes in prop::collection::vec(prop_oneof![0..300usize, 4000..4200usize, 250_000..270_000usize], 1..8),
        write_step in prop_oneof![7..40usize, 1000..400_000usize],
        read_step in prop_oneof![1..20usize, 1000..400_000usize],
    ) {
        let payloads: Vec<Vec<u8>> = sizes.iter().map(|&len| (0..len).map(|i| (i % 251) as u8).collect()).collect();
        let sent = payloads.iter().enumerate().map(|(id, values)| push(id as i32, values)).collect();
        let (hello, received) = decode(&encode(OURS, true, sent, write_step), read_step).unwrap();
        prop_assert_eq!(hello, Some(OURS));
        prop_assert_eq!(received.len(), payloads.len());
        for (id, (message, payload)) in received.iter().zip(&payloads).enumerate() {
            prop_assert_eq!(as_request(message).envelope, envelope(id as i32));
            prop_assert!(*as_request(message).values.bytes == payload[..]);
        }
    }

    #[test]
    fn damage_never_costs_the_messages_before_it(at in 0..40usize, byte: u8) {
        let intact = encode(OURS, true, vec![push(1, &[1; 9])], usize::MAX).len();
        let mut stream = encode(OURS, true, vec![push(1, &[1; 9]), push(2, &[2; 20])], usize::MAX);
        stream[intact + at] = byte;
        match decode(&stream, 1) {
            Ok((_, messages)) => prop_assert_eq!(&*as_request(&messages[0]).values.bytes, &[1; 9]),
            Err(error) => prop_assert!(!error.to_string().is_empty()),
        }
    }
}

#[test]
fn a_batch_says_what_its_entries_did_in_twenty_bytes_each() {
    for (count, step) in [(2, 3), (60, 5000)] {
        let operations = [Operation::Push, Operation::Pull, Operation::PushPull];
        let entry = |id: i32| {
            let operation = operations[id as usize % 3];
            let envelope =
                Envelope { store: 70_000, priority: -id, operation, is_fused: id == 2, ..envelope(id) };
            (envelope, vec![id as u8; 17 * id as usize])
        };
        let sent: Vec<_> = (0..count).map(entry).collect();
        let mut batch = Batch::new(&Pool::default()).unwrap();
        sent.iter().for_each(|(envelope, values)| batch.push(envelope, u32::MAX, values));
        assert_eq!(batch.bytes().len(), 4 + sent.iter().map(|(_, values)| 20 + values.len()).sum::<usize>());
        let (_, received) =
            decode(&encode(OURS, true, vec![Message::Batch(batch), push(1, &[])], step), step).unwrap();
        let [Message::Batch(batch), Message::Request(_)] = &received[..] else { panic!("{received:?}") };
        let entries: Vec<_> =
            batch.entries(2).map(|(envelope, values)| (envelope, values.to_vec())).collect();
        assert_eq!((entries, batch.capture()), (sent, u32::MAX));
    }
}

#[test]
fn a_batch_that_ends_inside_an_entry_is_refused() {
    let mut batch = Batch::new(&Pool::default()).unwrap();
    batch.push(&envelope(1), 0, b"four");
    for len in (0..batch.bytes().len()).filter(|&len| len != 4) {
        assert!(Batch::parse(Buffer::copy_of(&batch.bytes()[..len]).unwrap(), [0; 2]).is_err(), "{len}");
    }
}

#[test]
fn waiting_messages_leave_by_priority_then_in_order() {
    let messages = [0, 5, -1, 5]
        .into_iter()
        .zip(0..)
        .map(|(priority, id)| request(Envelope { priority, ..envelope(id) }, 0, &[]));
    let (_, received) = decode(&encode(OURS, true, messages.collect(), 100), 100).unwrap();
    assert_eq!(
        received.iter().map(|message| as_request(message).envelope.id).collect::<Vec<_>>(),
        [1, 3, 0, 2]
    );
}

#[test]
fn the_extension_crosses_only_links_where_both_ends_announced_it() {
    for (sender, receiver) in [(true, true), (true, false), (false, true)] {
        let stream =
            encode(Hello { extended: sender, ..OURS }, receiver, vec![Control::Leave(0).into()], 100);
        let (_, received) = decode(&stream, 100).unwrap();
        assert_eq!(
            matches!(&received[0], Message::Control(control) if **control == Control::Leave(0)),
            sender && receiver
        );
    }
}

/// What `message` reads as at the other end.
fn round_trip(message: Message) -> Message {
    decode(&encode(OURS, true, vec![message], 100), 100).unwrap().1.remove(0)
}

#[test]
fn commands_survive_their_header() {
    let pairs = |name: &str, value: &str| vec![(name.to_owned(), value.to_owned())];
    for command in [
        Command::Control { head: 77, body: vec![0xff, 0] },
        Command::Optimizer {
            keys: None,
            change: OptimizerChange::Set(b"N.".to_vec()),
            pushes: 0,
            is_dry_run: true,
        },
        Command::Optimizer {
            keys: Some(vec![]),
            change: OptimizerChange::Update(pairs("wd", "1")),
            pushes: 9,
            is_dry_run: true,
        },
        Command::Optimizer {
            keys: Some(vec![0, 7]),
            change: OptimizerChange::PlainSums,
            pushes: 1,
            is_dry_run: true,
        },
        Command::Stop,
        Command::Compression("1,0.500000".to_owned()),
        Command::Profiler(ProfilerCommand::Config(pairs("filename", "a,b:c.json"))),
        Command::Profiler(ProfilerCommand::Pause(true)),
        Command::Profiler(ProfilerCommand::Unfollow(15)),
        Command::Profiler(ProfilerCommand::Unfollow(u32::MAX)),
        Command::Profiler(ProfilerCommand::Stats(StatsQuery {
            reset: true,
            format: 1,
            sort_by: 4,
            ascending: false,
        })),
    ] {
        let tag = CallTag {
            id: 4,
            store: 2,
            priority: -1,
            is_for_profiler: matches!(command, Command::Profiler(_)),
        };
        let received = round_trip(Message::Command(tag, Box::new(command.clone())));
        assert!(
            matches!(&received, Message::Command(got, same) if (*got, &**same) == (tag, &command)),
            "{received:?}"
        );
    }
}

#[test]
fn so_do_control_messages() {
    let nodes = [NodeId::server(0), NodeId::worker(0), NodeId::SCHEDULER]
        .map(|id| (id, Address { host: "h".into(), port: 7 }));
    for control in [
        Control::Table {
            nodes: nodes.into(),
            native: true,
            features: Features {
                averages: true,
                uneven_shards: false,
                host_sums: true,
                batches: true,
                pieces: true,
                tables: true,
            },
            job: 5,
        },
        Control::Barrier { store: 3, group: Group::WORKERS, kind: Some(BarrierKind::CreateSync) },
        Control::Release { store: 3, outcome: Err(error!("no")) },
        Control::Abort(Failure::loss(NodeId::worker(1), &error!("gone"))),
        Control::Open(1),
        Control::End,
        Control::Stuck { question: 2, waiting_for: Some("a key".into()) },
        Control::Heartbeat,
        Control::Pong { sent: 1, answered: 2 },
    ] {
        let received = round_trip(control.clone().into());
        assert!(matches!(&received, Message::Control(same) if **same == control), "{received:?}");
    }
}

#[test]
fn broken_streams_name_their_fault() {
    let after_hello = |bytes: &[u8]| [&encode(OURS, true, Vec::new(), 100), bytes].concat();
    for (stream, fault) in [
        (b"GET / HTTP/1.1\r\n".to_vec(), "does not speak ZMTP"),
        (after_hello(&[0x80, 0]), "unknown frame flags"),
        (after_hello(&[2, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff]), "over the limit"),
        (after_hello(&[0, 1, 0xff]), "malformed header"),
        (after_hello(&[1, 0, 0, 0]), "no values frame"),
        (after_hello(&[1, 0, 1, 3, 1, 2, 3]), "ends inside a number"),
        (after_hello(&[1, 0, 1, 0, 1, 0, 1, 0]), "more than three"),
    ] {
        let error = decode(&stream, 5).unwrap_err().to_string();
        assert!(error.contains(fault), "{error}");
    }
}
