//! A worker's running totals of blocked time, and of own time in each phase. `steps` takes their differences.

/// Phases whose names come later than this many count as no phase.
pub const MAX_PHASES: usize = 12;
const MAX_NAME_BYTES: usize = 100;
/// A thread may end without ending its phase, so only the latest are remembered.
const MAX_OPEN_PHASES: usize = 16;

/// The totals at one moment, in nanoseconds.
#[derive(Clone, Copy)]
pub struct Totals {
    pub at: u64,
    pub blocked: u64,
    pub phases: [u64; MAX_PHASES],
}

impl Totals {
    pub const ZERO: Self = Self { at: 0, blocked: 0, phases: [0; MAX_PHASES] };

    pub fn own(&self) -> u64 {
        self.at - self.blocked
    }
}

/// What a wait is for.
#[derive(Clone, Copy)]
pub enum Wait {
    /// Other nodes. The worker is blocked while any such wait lasts.
    Others,
    /// The work that the program has queued on a GPU. The worker is computing meanwhile, even if its host waits too.
    Gpu,
}

pub struct Account {
    totals: Totals,
    /// How many waits of each kind are under way.
    waits: [u32; 2],
    pub names: Vec<String>,
    /// Each thread that is in a phase, with the place of its name. The last to begin counts.
    open: Vec<(usize, usize)>,
}

impl Account {
    pub const fn new() -> Self {
        Self { totals: Totals::ZERO, waits: [0; 2], names: Vec::new(), open: Vec::new() }
    }

    /// Brings the totals up to `now`. Call it before each change.
    pub fn advance(&mut self, now: u64) -> Totals {
        let elapsed = now.saturating_sub(self.totals.at);
        self.totals.at += elapsed;
        if self.waits[Wait::Others as usize] > 0 && self.waits[Wait::Gpu as usize] == 0 {
            self.totals.blocked += elapsed;
        } else if let Some(&(_, phase)) = self.open.last() {
            self.totals.phases[phase] += elapsed;
        }
        self.totals
    }

    pub fn set_waiting(&mut self, wait: Wait, is_waiting: bool) {
        let count = &mut self.waits[wait as usize];
        *count = count.saturating_add_signed(if is_waiting { 1 } else { -1 });
    }

    /// Ends a thread's phase, and begins the one with this name.
    pub fn switch_phase(&mut self, thread: usize, name: Option<&str>) {
        self.open.retain(|&(other, _)| other != thread);
        let Some(name) = name else { return };
        let name = &name[..name.floor_char_boundary(MAX_NAME_BYTES)];
        let place = self.names.iter().position(|known| known == name).unwrap_or(self.names.len());
        if place == MAX_PHASES {
            return;
        }
        if place == self.names.len() {
            self.names.push(name.to_owned());
        }
        if self.open.len() == MAX_OPEN_PHASES {
            self.open.remove(0);
        }
        self.open.push((thread, place));
    }
}
