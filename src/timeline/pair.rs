//! Matches a worker's records of its requests with a server's. `causal` takes delays from the matches,
//! `derived` draws arrows, and `analysis` finds round trips.

use super::process::ProcessTrace;
use super::request::RequestRecord;

/// How far the clocks may be off, when a match is made by time. A replacement takes longer than this to start.
const SLACK_NS: i64 = 50_000_000;

/// A worker and a server of one job, as places in the list of processes.
#[derive(Clone, Copy)]
pub struct NodePair {
    pub worker: usize,
    pub server: usize,
}

impl NodePair {
    pub fn all(processes: &[ProcessTrace]) -> Vec<NodePair> {
        let with_role = |role| (0..processes.len()).filter(move |&at| processes[at].rank_as(role).is_some());
        let pairs = with_role("worker")
            .flat_map(|worker| with_role("server").map(move |server| NodePair { worker, server }));
        let job = |at: usize| processes[at].origin.job.as_ref();
        pairs.filter(|pair| job(pair.worker).zip(job(pair.server)).is_none_or(|(a, b)| a == b)).collect()
    }

    /// The requests that both ends recorded: the worker's record, and the server's.
    pub fn requests(
        self,
        processes: &[ProcessTrace],
    ) -> impl Iterator<Item = (&RequestRecord, &RequestRecord)> {
        let between = |own: usize, other: usize| {
            let requests = &processes[own].requests;
            let peer = processes[other].origin.rank.unwrap_or(0);
            let [from, to] = [0, 1].map(|more| {
                requests.partition_point(|request| u64::from(request.peer) < u64::from(peer) + more)
            });
            &requests[from..to]
        };
        let (mut asked, mut served) = (between(self.worker, self.server), between(self.server, self.worker));
        let survives_losses = processes[self.worker].origin.incarnation.is_some();
        let by_time =
            survives_losses.then(|| match_by_time(std::mem::take(&mut asked), std::mem::take(&mut served)));
        let mut served = served.iter().peekable();
        let by_round = asked.iter().filter_map(move |asked| {
            while served.next_if(|served| served.id < asked.id).is_some() {}
            let same = |served: &&RequestRecord| {
                (served.id, served.round, served.operation) == (asked.id, asked.round, asked.operation)
            };
            Some((asked, served.next_if(same)?))
        });
        by_round.chain(by_time.into_iter().flatten())
    }

    /// When each message was sent, and how long it seemed to take: a request, and then its reply.
    pub fn messages(self, processes: &[ProcessTrace]) -> impl Iterator<Item = [(i64, i64); 2]> {
        self.requests(processes).map(|(asked, served)| {
            let sent = asked.at(asked.ready);
            let answered = served.at(served.reply);
            [(sent, served.start - sent), (answered, asked.at(asked.reply) - answered)]
        })
    }

    /// The shortest time that a request seemed to take to the server, and a reply back.
    pub fn least_delays(self, processes: &[ProcessTrace]) -> Option<(i64, i64)> {
        let delays = self.messages(processes).map(|[(_, there), (_, back)]| (there, back));
        delays.reduce(|a, b| (a.0.min(b.0), a.1.min(b.1)))
    }
}

/// In a job that survives losses the two ends may count rounds differently, each holder of a rank uses the same ids, and
/// a server may answer one id for several shards. Those are matched in the order of their replies, if none is missing.
fn match_by_time<'a>(
    asked: &'a [RequestRecord],
    served: &'a [RequestRecord],
) -> impl Iterator<Item = (&'a RequestRecord, &'a RequestRecord)> {
    let is_same =
        |a: &RequestRecord, b: &RequestRecord| (a.id, a.operation, a.key) == (b.id, b.operation, b.key);
    asked.chunk_by(|a, b| a.id == b.id).flat_map(move |of_id| {
        let [from, to] = [0, 1]
            .map(|more| served.partition_point(|each| u64::from(each.id) < u64::from(of_id[0].id) + more));
        let [first, last] = [of_id[0], of_id[of_id.len() - 1]];
        let time = first.at(first.ready) - SLACK_NS..last.at(last.end) + SLACK_NS;
        let served =
            served[from..to].iter().filter(move |each| is_same(each, &first) && time.contains(&each.start));
        let is_whole = served.clone().count() == of_id.len();
        of_id.iter().zip(served).filter(move |_| is_whole)
    })
}
