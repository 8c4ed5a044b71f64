//! Numbers, tables and colours for people. Nothing here knows about snapshots.

pub mod escape;
pub mod paint;
pub mod table;
pub mod units;
pub mod when;
