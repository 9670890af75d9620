//! Batches of rows of tokens that differ in length.
//!
//! A batch's rows are dealt into one *sequence* for each shard, so that all get about equally many tokens, and lie end to
//! end there. The sequences are the batch axis of the program. They follow from the batch and the number of shards alone.

use std::cmp::Reverse;
use std::sync::Arc;

use polyreme_core::ops::IGNORED_LABEL;
use polyreme_core::reader::{Batching, Source};
use polyreme_formats::language::Corpus;

use crate::{Array, DType, Field, Result};

pub(crate) const POSITION: &str = "position";
pub(crate) const IS_TOKEN: &str = "is_token";

/// The name of the sequences' axis.
pub(super) const LENGTH: &str = "length";

#[derive(Clone)]
pub(super) struct Packed {
    pub corpus: Arc<Corpus>,
    /// Whether each row is a sequence by itself. Random draws follow a token's place in the batch, which packing would
    /// make depend on the layout.
    pub keeps_rows_apart: bool,
    /// Those of the corpus that it has, unless it has all.
    pub rows: Option<Arc<[usize]>>,
}

/// The rows of each sequence, and the length that all are padded to.
struct Deal {
    sequences: Vec<Vec<usize>>,
    length: usize,
}

/// Each new length costs a new plan, so there are few, which waste 3% at most from 512 on.
fn padded(length: usize) -> usize {
    length.next_multiple_of((length.next_power_of_two() / 64).max(16))
}

impl Packed {
    pub fn len(&self) -> usize {
        self.rows.as_ref().map_or(self.corpus.rows(), |rows| rows.len())
    }

    fn in_corpus(&self, row: usize) -> usize {
        self.rows.as_ref().map_or(row, |rows| rows[row])
    }

    /// With only some of its rows.
    pub fn only(&self, rows: &[usize]) -> Self {
        Self { rows: Some(rows.iter().map(|&row| self.in_corpus(row)).collect()), ..self.clone() }
    }

    /// The shape of each is that of the longest row.
    pub fn fields(&self) -> Vec<Field> {
        let shape = [(0..self.len()).map(|row| self.inputs(row)).max().unwrap_or(0)];
        let fields = [("x", DType::I64), (POSITION, DType::I64), ("label", DType::I64), (IS_TOKEN, DType::Bool)];
        fields.map(|(name, dtype)| Field::new(name, dtype, &shape)).into()
    }

    /// The last token of a row is only a label.
    fn inputs(&self, row: usize) -> usize {
        self.corpus.row(self.in_corpus(row)).len() - 1
    }

    /// The longest row that is left goes to the shortest sequence.
    fn deal(&self, rows: &[usize], shards: usize) -> Deal {
        let mut sequences = Vec::from_iter(rows.iter().map(|&row| vec![row]));
        if !self.keeps_rows_apart && shards < rows.len() {
            let mut rows = rows.to_vec();
            rows.sort_by_key(|&row| Reverse(self.inputs(row)));
            sequences = vec![Vec::new(); shards];
            let mut lengths = vec![0; shards];
            for row in rows {
                let shortest = (0..shards).min_by_key(|&sequence| lengths[sequence]).expect("there is a shard");
                sequences[shortest].push(row);
                lengths[shortest] += self.inputs(row);
            }
        }
        let lengths = sequences.iter().map(|rows| rows.iter().map(|&row| self.inputs(row)).sum());
        Deal { length: padded(lengths.max().unwrap_or(0)), sequences }
    }

    /// The sequences and their length in a batch of the longest rows.
    pub fn largest_batch(&self, size: usize, shards: usize) -> [usize; 2] {
        let mut rows = Vec::from_iter(0..self.len());
        rows.sort_by_key(|&row| Reverse(self.inputs(row)));
        rows.truncate(size);
        let Deal { sequences, length } = self.deal(&rows, shards);
        [sequences.len(), length]
    }

    pub fn source(&self, batching: Batching) -> Box<dyn Source> {
        Box::new(Packer { packed: self.clone(), batching, epoch: None, order: Vec::new() })
    }
}

struct Packer {
    packed: Packed,
    batching: Batching,
    /// The epoch that `order` is of.
    epoch: Option<u64>,
    order: Vec<usize>,
}

impl Source for Packer {
    fn fill(&mut self, epoch: u64, index: usize, batch: &mut Vec<Array>) -> Result<Option<usize>> {
        let Batching { size, share, .. } = self.batching;
        if self.epoch.replace(epoch) != Some(epoch) {
            self.batching.order(self.packed.len(), epoch, &mut self.order);
        }
        let Some(rows) = self.order.chunks(size).nth(index) else { return Ok(None) };
        let Deal { sequences, length } = self.packed.deal(rows, share.parts);
        let own = &sequences[share.rows(sequences.len())];

        // Padding is rows of one token each, which see nothing else and do not count.
        let mut tokens = vec![0i64; own.len() * length];
        let mut positions = vec![0i64; tokens.len()];
        let mut labels = vec![IGNORED_LABEL; tokens.len()];
        let mut is_token = vec![false; tokens.len()];
        for (sequence, rows) in own.iter().enumerate() {
            let pairs =
                rows.iter().flat_map(|&row| self.packed.corpus.row(self.packed.in_corpus(row)).windows(2).zip(0..));
            for (at, (pair, position)) in (sequence * length..).zip(pairs) {
                tokens[at] = pair[0].number().into();
                positions[at] = position;
                is_token[at] = true;
                if pair[1].counts() {
                    labels[at] = pair[1].number().into();
                }
            }
        }

        let shape = [own.len(), length];
        *batch = vec![
            Array::new(&shape, &tokens)?,
            Array::new(&shape, &positions)?,
            Array::new(&shape, &labels)?,
            Array::new(&shape, &is_token)?,
        ];
        Ok(Some(sequences.len()))
    }
}
