//! Which rank's profiler commands a server obeys.
//!
//! A capture belongs to the lowest rank that configured or started it, until that rank stops it.
//! Other ranks' commands, and late copies of the owner's, only flush. A worker starts a capture by
//! command, or by putting the number of its own capture on its data requests.

use rustc_hash::FxHashMap;

use super::dedup::CommandDedup;
use crate::base::{Error, Result};
use crate::protocol::ProfilerCommand;

/// What the server's profiler is to do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProfilerAction<'a> {
    Execute(&'a ProfilerCommand),
    /// Write what has been recorded, if there is a file.
    Flush,
    /// Begin a new file for a capture that follows a worker's.
    Prepare,
}

type Profiler<'a> = &'a mut dyn FnMut(ProfilerAction) -> Result<String>;

struct Capture {
    owner: u32,
    /// The number, in the log, of the command that opened it.
    opened_by: u64,
}

/// The ownership of a server's profiler.
#[derive(Default)]
pub struct Ownership {
    open: Option<Capture>,
    dedup: CommandDedup,
    /// The number of the latest capture that each rank has asked to be followed.
    followed: FxHashMap<u32, u32>,
    /// Why following failed. A data request cannot report that, so the stop does.
    failure: Option<Error>,
}

impl Ownership {
    /// Has `run` carry out what `rank`'s command comes to.
    pub fn execute(&mut self, rank: u32, command: &ProfilerCommand, run: Profiler) -> Result<String> {
        let (opens, closes) = match *command {
            ProfilerCommand::Stats(_) => return run(ProfilerAction::Execute(command)),
            ProfilerCommand::Dump(false) => return run(ProfilerAction::Flush),
            ProfilerCommand::Unfollow(capture) => return self.unfollow(rank, capture, run),
            ProfilerCommand::Config(_) | ProfilerCommand::State(true) => (true, false),
            ProfilerCommand::State(false) | ProfilerCommand::Dump(true) => (false, true),
            ProfilerCommand::Pause(_) => (false, false),
        };
        if let Some(original) = self.dedup.recognise(rank, command, 0) {
            if let Some(capture) = self.open.as_mut().filter(|capture| opens && original >= capture.opened_by)
            {
                capture.owner = capture.owner.min(rank);
            }
            return run(ProfilerAction::Flush);
        }
        let allowed = self
            .open
            .as_ref()
            .map_or(opens, |capture| rank == capture.owner || (opens && rank < capture.owner));
        if !allowed {
            return run(ProfilerAction::Flush);
        }
        let outcome = run(ProfilerAction::Execute(command))?;
        let opened_by = self.open.as_ref().map_or(self.dedup.next_number(), |capture| capture.opened_by);
        self.open = (!closes).then_some(Capture { owner: rank, opened_by });
        self.dedup.record(rank, command, 0);
        Ok(outcome)
    }

    /// Starts a capture, or joins the open one, when `rank`'s requests first carry this number.
    pub fn follow(&mut self, rank: u32, capture: u32, run: Profiler) {
        let latest = self.followed.entry(rank).or_default();
        if capture <= *latest {
            return;
        }
        *latest = capture;
        let start = ProfilerAction::Execute(&ProfilerCommand::State(true));
        let started = match &mut self.open {
            Some(open) if rank > open.owner => return,
            Some(open) => {
                open.owner = rank;
                run(start)
            }
            None => run(ProfilerAction::Prepare).and_then(|_| run(start)).inspect(|_| {
                self.open = Some(Capture { owner: rank, opened_by: self.dedup.next_number() });
            }),
        };
        self.failure = started.err();
    }

    fn unfollow(&mut self, rank: u32, capture: u32, run: Profiler) -> Result<String> {
        // A server that got no request in the whole capture still has a file to show for it.
        if self.followed.values().all(|&latest| latest < capture) {
            self.follow(rank, capture, run);
        }
        // A request that was still queued on the worker must not start the capture again.
        self.followed.insert(rank, capture);
        let stopped = self.open.take_if(|open| open.owner == rank).is_some();
        let outcome = run(if stopped {
            ProfilerAction::Execute(&ProfilerCommand::State(false))
        } else {
            ProfilerAction::Flush
        });
        self.failure.take().map_or(outcome, Err)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays steps such as `0a` (rank 0 configures file `a`), `1+` (rank 1 starts) and `1-` (stops),
    /// and returns those that were obeyed.
    fn obeyed(script: &str) -> String {
        let mut ownership = Ownership::default();
        let is_obeyed = |step: &&str| {
            let command = match &step[1..] {
                "+" => ProfilerCommand::State(true),
                "-" => ProfilerCommand::State(false),
                file => ProfilerCommand::Config(vec![("filename".to_owned(), file.to_owned())]),
            };
            let mut run =
                |action: ProfilerAction| Ok((action == ProfilerAction::Execute(&command)).to_string());
            ownership.execute(step[..1].parse().unwrap(), &command, &mut run).unwrap() == "true"
        };
        script.split(' ').filter(is_obeyed).collect::<Vec<_>>().join(" ")
    }

    /// Plays steps such as `1>2` (rank 1's request carries capture 2) and `1.2` (it ends that), and
    /// returns what the profiler did: `n` for a new file, `+` and `-` for start and stop, `f` for flush.
    fn followed(script: &str) -> String {
        let (mut ownership, mut done) = (Ownership::default(), String::new());
        let mut run = |action: ProfilerAction| {
            done.push(match action {
                ProfilerAction::Prepare => 'n',
                ProfilerAction::Flush => 'f',
                ProfilerAction::Execute(ProfilerCommand::State(true)) => '+',
                ProfilerAction::Execute(_) => '-',
            });
            Ok(String::new())
        };
        for step in script.split(' ') {
            let (rank, capture) = (step[..1].parse().unwrap(), step[2..].parse().unwrap());
            match &step[1..2] {
                ">" => ownership.follow(rank, capture, &mut run),
                _ => drop(ownership.execute(rank, &ProfilerCommand::Unfollow(capture), &mut run).unwrap()),
            }
        }
        done
    }

    #[test]
    fn each_followed_capture_gets_one_file() {
        assert_eq!(followed("3>1 3>1 3.1 3>1 3>2 3.2"), "n+-n+-");
        assert_eq!(followed("1>1 0>1 1.1 0>1 0.1"), "n++f-");
        assert_eq!(followed("0>1 1>1 0.1 1>1 1.1"), "n+-f");
        assert_eq!(followed("0.1 1.1"), "n+-f");
    }

    #[test]
    fn a_lone_rank_owns_its_capture() {
        assert_eq!(obeyed("3a 3+ 3- 3+ 3-"), "3a 3+ 3- 3+ 3-");
    }

    #[test]
    fn the_lowest_rank_decides_when_a_shared_capture_stops() {
        assert_eq!(obeyed("1a 1+ 0a 0+ 1- 0-"), "1a 1+ 0-");
        assert_eq!(obeyed("0a 1b 1+ 0+ 0- 1-"), "0a 0+ 0-");
    }

    #[test]
    fn a_slow_ranks_copies_neither_restart_nor_erase() {
        assert_eq!(obeyed("1a 1+ 1- 0a 0+ 0-"), "1a 1+ 1-");
        assert_eq!(obeyed("1a 1+ 1- 1b 1+ 0a 0+ 0- 1-"), "1a 1+ 1- 1b 1+ 1-");
    }

    #[test]
    fn any_rank_may_open_the_next_capture() {
        assert_eq!(obeyed("0a 0+ 0- 2b 2+ 2-"), "0a 0+ 0- 2b 2+ 2-");
        assert_eq!(obeyed("0a 1a 0+ 1+ 1- 0- 1a 0a 1+ 0+ 1- 0-"), "0a 0+ 0- 1a 0+ 0-");
    }
}
