//! Programs on real devices: the table of ops, the two engines, and the passes.

mod attention;
mod engines;
mod fast_paths;
mod flash;
mod frozen;
mod guarded;
mod harness;
mod mistakes;
mod passes;
mod plain;
mod shortcuts;
mod special_values;
mod table;
mod windows;
