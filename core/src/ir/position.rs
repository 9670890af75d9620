//! Which of a job's copies of a program is being compiled.

/// What lowerings need to know of the layout. The default is one device with the whole batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    /// The number of this replica.
    pub replica: usize,
    /// The number of replicas.
    pub replicas: usize,
    /// The part of the batch that this copy sees, unless it sees all.
    pub shard: Option<Shard>,
}

/// Some rows of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    /// How many: at least one.
    pub rows: usize,
    /// The rows of the whole batch.
    pub of: usize,
    /// Whether batch norm standardises by these rows alone.
    pub local_norm: bool,
}

impl Default for Position {
    fn default() -> Self {
        Self { replica: 0, replicas: 1, shard: None }
    }
}
