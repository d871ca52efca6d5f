use std::io::Read;

use super::*;
use crate::base::Result;
use crate::base::clock::{Anchor, Scale};
use crate::trace::chrome::ChromeWriter;
use crate::trace::recorder::{Batch, ThreadInfo};
use crate::trace::{Description, Event, Name, Origin, Request};

const PID: u32 = 77;
const ANCHORS: [Anchor; 2] = [
    Anchor { ticks: 1 << 40, monotonic_ns: 5 << 30, unix_ns: 0 },
    Anchor { ticks: (1 << 40) + 2_600_000, monotonic_ns: (5 << 30) + 1_000_000, unix_ns: 0 },
];

fn description(dropped: u64) -> Description {
    Description {
        origin: Origin { node: "server0".into(), dropped, ..Origin::default() },
        ..Description::default()
    }
}

/// Records of every kind, whose numbers have every length.
fn batch(random: &mut fastrand::Rng, thread: u32, count: usize) -> Batch {
    let names = ["plain", "\"quoted\"\n", ""].map(|text| Name::new("binary test", text));
    let mut batch = Batch {
        thread: ThreadInfo { number: thread, name: (thread == 1).then(|| "main".to_owned()) },
        events: Vec::new(),
        requests: Vec::new(),
    };
    for at in 0..count {
        let [a, b, c, d] = [(); 4].map(|()| random.u64(..) >> random.u32(..64));
        let [start, end] = [(); 2].map(|()| ANCHORS[0].ticks + random.u64(..2_600_000));
        let [ready, reply, s0, s1, u0, u1] =
            [(); 6].map(|()| if random.bool() { 0 } else { start + random.u64(..90_000) });
        let name = names[random.usize(..3)];
        batch.events.push(match at % 3 {
            0 => Event::Span { name, start, end },
            1 => Event::Counter { name, at: start, value: a.wrapping_sub(b) as i64 },
            _ => Event::Marker { name, at: start, scope: SCOPES[random.usize(..3)] },
        });
        batch.requests.push(Request {
            is_async: random.bool(),
            peer: a as u32 % 300,
            id: b as u32,
            round: c,
            bytes: d,
            ready,
            sum: [s0, s1],
            update: [u0, u1],
            reply,
            end,
            ..Request::begun(SIDES[at % 3], OPERATIONS[at % 4], name, start)
        });
    }
    batch
}

/// A file of three flushes, and after each its length and the JSON that a node would have written by then.
fn capture(count: usize) -> (Vec<u8>, Vec<(usize, String)>) {
    let mut random = fastrand::Rng::with_seed(3);
    let scale = Scale::between(ANCHORS[0], ANCHORS[1]);
    let mut encoder = Encoder::default();
    let mut chrome = ChromeWriter::new(PID, "server0");
    let mut file = Encoder::header(PID);
    let mut stages = Vec::new();
    for flush in 0..3 {
        let batches = [1, 2].map(|thread| batch(&mut random, thread, count));
        file.extend(encoder.block(&description(flush), ANCHORS, &batches));
        batches.iter().for_each(|batch| chrome.events(&batch.thread, &batch.events, &scale));
        let mut requests: Vec<_> = batches.iter().flat_map(|batch| batch.requests.clone()).collect();
        requests.sort_by_key(ChromeWriter::request_order);
        requests.iter().for_each(|request| chrome.request(request, &scale));
        let text = [chrome.text().clone(), description(flush).ending()].concat();
        stages.push((file.len(), String::from_utf8(text).unwrap()));
    }
    (file, stages)
}

/// The JSON, and what was wrong with the file.
fn read(file: &[u8]) -> Result<(String, Option<String>)> {
    let mut stream = JsonStream::new(file)?;
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    Ok((text, stream.damage().map(ToString::to_string)))
}

#[test]
fn a_capture_reads_as_the_json_that_its_node_would_have_written() {
    let (file, stages) = capture(200);
    assert_eq!(read(&file).unwrap(), (stages[2].1.clone(), None));
}

#[test]
fn a_capture_cut_anywhere_keeps_its_whole_flushes() {
    let (file, stages) = capture(1);
    for cut in MAGIC.len()..file.len() {
        match stages.iter().rfind(|&&(len, _)| len <= cut) {
            None => assert!(read(&file[..cut]).is_err()),
            Some((len, text)) => {
                let damage = format!("the block at byte {len} cannot be read: the file ends inside it");
                assert_eq!(read(&file[..cut]).unwrap(), (text.clone(), (cut > *len).then_some(damage)));
            }
        }
    }
}

#[test]
fn damage_is_named_and_the_flushes_before_it_are_kept() {
    let (file, stages) = capture(1);
    let (start, before) = &stages[1];
    for (at, cause) in [(3, "over the limit"), (2, "ends inside"), (4, "checksum"), (40, "checksum")] {
        let mut file = file.clone();
        file[start + at] ^= 0x40;
        let (text, damage) = read(&file).unwrap();
        assert_eq!(&text, before);
        assert!(damage.as_ref().is_some_and(|damage| damage.contains(cause)), "{damage:?}");
    }
}

#[test]
fn nonsense_under_a_right_checksum_is_refused_or_gives_valid_json() {
    let (file, stages) = capture(3);
    let contents = Encoder::header(PID).len() + BLOCK_HEADER_BYTES..stages[0].0;
    let mut random = fastrand::Rng::with_seed(5);
    let mut refused = 0;
    for _ in 0..2000 {
        let mut file = file[..contents.end].to_vec();
        let at = random.usize(contents.clone());
        let run = random.usize(1..10).min(contents.end - at);
        file[at..][..run].fill(random.u8(..));
        let checksum = crc32fast::hash(&file[contents.clone()]);
        file[contents.start - 4..contents.start].copy_from_slice(&checksum.to_le_bytes());
        match read(&file) {
            Ok((text, _)) => drop(serde_json::from_str::<serde::de::IgnoredAny>(&text).unwrap()),
            Err(_) => refused += 1,
        }
    }
    assert!((100..1900).contains(&refused), "{refused}");
}

#[test]
fn a_later_version_is_refused() {
    let (mut file, _) = capture(0);
    file[MAGIC.len()] += 1;
    assert!(read(&file).unwrap_err().to_string().contains("version 2, and this kvscope reads up to 1"));
}
