//! Growing tables, over all their servers.
//!
//! `summary` adds up each table's parts and finds a hot id or server, for `kvscope status` and for the report alike.
//! `recorded` makes the report's rows from a recording's counters, and `remarks` puts what stands out into words.

mod recorded;
mod remarks;
mod summary;

pub use self::recorded::tabulate;
pub use self::remarks::remark_on;
pub use self::summary::TableParts;
