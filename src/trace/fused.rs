//! Records a push and a pull that travelled as one request as the two calls that the program made.

use super::{Operation, Probe, Request, Side};

impl Request {
    /// Records it or, if it `is_fused`, a push that ends where the reply begins and a pull that has the reply.
    #[inline]
    pub fn record(&self, is_fused: bool, probe: &dyn Probe) {
        if !is_fused {
            return probe.record(self);
        }
        probe.record(&Self { operation: Operation::Push, end: self.reply, ..*self });
        let start = if self.side == Side::Worker { self.ready } else { self.reply };
        let id = self.id.wrapping_add(1);
        probe.record(&Self {
            operation: Operation::Pull,
            id,
            start,
            ready: start,
            sum: [0; 2],
            update: [0; 2],
            ..*self
        });
    }
}
