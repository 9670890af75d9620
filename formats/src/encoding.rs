//! What a tokenizer makes of a text.

/// The lists have an entry for each token.
pub(crate) struct Encoding {
    pub ids: Vec<u32>,
    /// The bytes of the text that each stands for.
    pub offsets: Vec<(usize, usize)>,
    /// Which text of a pair each is from.
    pub types: Vec<u32>,
    /// Whether the text has lost its end.
    pub is_truncated: bool,
}
