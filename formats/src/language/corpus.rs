//! A file of text as rows of tokens. It is tokenized once, in parallel, into a file without a name, so it may be larger
//! than memory.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use bytemuck::{Pod, Zeroable};
use memmap2::Mmap;
use polyreme_core::{Error, Result, bail, ensure, error};
use rayon::prelude::*;

use super::Tokenizer;
use super::rows::Rows;
use crate::file::{self, Wanted};

/// The bytes of text that are tokenized between two writes.
const BLOCK: usize = 4 << 20;

/// Those that one thread takes of plain text.
const PIECE: usize = 64 << 10;

/// The most bytes of one line. The tokenizer needs a hundred times as many.
const MAX_LINE: usize = 16 << 20;

/// A token's number, and whether the loss counts it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Token(u32);

impl Token {
    const COUNTS: u32 = 1 << 31;

    pub(super) fn new(number: u32, counts: bool) -> Self {
        Self(if counts { number | Self::COUNTS } else { number })
    }

    /// Its number in the vocabulary.
    pub fn number(self) -> u32 {
        self.0 & !Self::COUNTS
    }

    /// Whether the model is to predict it.
    pub fn counts(self) -> bool {
        self.0 & Self::COUNTS != 0
    }
}

/// Rows of tokens. Each has one that counts after its first.
pub struct Corpus {
    tokens: Mmap,
    /// Where each row begins, and where the last ends.
    bounds: Vec<usize>,
    /// Of all rows.
    pub checksum: u32,
    /// What the user should know of how it has been read.
    pub warnings: Vec<String>,
}

impl Corpus {
    /// Reads lines of JSON, or else plain text, as rows of at most `context` tokens.
    pub fn read(path: &Path, tokenizer: &Tokenizer, context: usize) -> Result<Self> {
        ensure!(context >= 2, Setting, "a row needs at least 2 tokens, so --context cannot be {context}");
        let mut writer = Writer::new(context)?;
        match &*file::extension(path) {
            "jsonl" | "ndjson" | "json" => {
                // A template may tell the date. That of the file stays the same on all ranks, and after a resume.
                let written = path.metadata().and_then(|metadata| metadata.modified()).ok();
                let now = written.unwrap_or(std::time::UNIX_EPOCH);
                file::read_as(path, Wanted::Lines, |bytes| read_rows(&bytes, &Rows::new(tokenizer, now), &mut writer))?;
            }
            "csv" | "tsv" => bail!(
                Data,
                "{} is a table, but a language model takes plain text, or a .jsonl file with a row on each line",
                path.display()
            ),
            _ => file::read_as(path, Wanted::Text, |bytes| read_text(&bytes, tokenizer, &mut writer))?,
        }
        writer.finish(&path.display().to_string())
    }

    /// So many rows of one length, to plan with.
    pub fn blank(rows: usize, length: usize) -> Result<Self> {
        let mut writer = Writer::new(length)?;
        for _ in 0..rows {
            writer.add(&vec![Token::new(0, true); length], 0)?;
        }
        writer.finish("the blank data")
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.bounds.len() - 1
    }

    /// One of them.
    pub fn row(&self, row: usize) -> &[Token] {
        &bytemuck::cast_slice(&self.tokens)[self.bounds[row]..self.bounds[row + 1]]
    }
}

/// Some rows that one warning tells of.
#[derive(Default)]
struct Tally {
    rows: usize,
    first_line: usize,
}

impl Tally {
    fn add(&mut self, line: usize) {
        if self.rows == 0 {
            self.first_line = line;
        }
        self.rows += 1;
    }
}

struct Writer {
    file: BufWriter<File>,
    context: usize,
    bounds: Vec<usize>,
    checksum: crc32fast::Hasher,
    too_long: Tally,
    /// Those with nothing to count.
    left_out: Tally,
}

fn no_room(cause: std::io::Error) -> Error {
    let folder = std::env::temp_dir();
    error!(System, "cannot keep the tokens in {}: {cause}; set TMPDIR to a folder with room", folder.display())
}

impl Writer {
    fn new(context: usize) -> Result<Self> {
        Ok(Self {
            file: BufWriter::new(tempfile::tempfile().map_err(no_room)?),
            context,
            bounds: vec![0],
            checksum: crc32fast::Hasher::new(),
            too_long: Tally::default(),
            left_out: Tally::default(),
        })
    }

    fn add(&mut self, row: &[Token], line: usize) -> Result<()> {
        if row.len() > self.context {
            self.too_long.add(line);
        }
        // What follows the last token that counts changes no loss.
        let Some(last) =
            row[..row.len().min(self.context)].iter().rposition(|token| token.counts()).filter(|&at| at > 0)
        else {
            self.left_out.add(line);
            return Ok(());
        };
        let row = &row[..=last];

        self.file.write_all(bytemuck::cast_slice(row)).map_err(no_room)?;
        self.checksum.update(&(row.len() as u64).to_le_bytes());
        self.checksum.update(bytemuck::cast_slice(row));
        self.bounds.push(self.bounds[self.bounds.len() - 1] + row.len());
        Ok(())
    }

    fn finish(self, source: &str) -> Result<Corpus> {
        let Self { file, context, bounds, checksum, too_long, left_out } = self;
        let advice = if too_long.rows > 0 { "; a larger --context may keep them" } else { "" };
        ensure!(
            bounds.len() > 1,
            Data,
            "{source} has no row with a token to count, such as a completion or an assistant's turn{advice}"
        );

        let all = bounds.len() - 1 + left_out.rows;
        let mut warnings = Vec::new();
        if too_long.rows > 0 {
            warnings.push(format!(
                "{} of the {all} rows of {source} have more than {context} tokens, and lose their end (the first is on \
                 line {}); --context sets that limit",
                too_long.rows, too_long.first_line
            ));
        }
        if left_out.rows > 0 {
            warnings.push(format!(
                "{} of the {all} rows of {source} have no token to count, such as a completion or an assistant's turn, \
                 and are left out (the first is on line {})",
                left_out.rows, left_out.first_line
            ));
        }

        let file = file.into_inner().map_err(|cause| no_room(cause.into_error()))?;
        // SAFETY: the file has no name, so nothing else can change it.
        let tokens = unsafe { Mmap::map(&file) }.map_err(no_room)?;
        Ok(Corpus { tokens, bounds, checksum: checksum.finalize(), warnings })
    }
}

fn as_text(bytes: &[u8]) -> Result<&str> {
    let text = str::from_utf8(bytes).map_err(|_| error!(Data, "it is not UTF-8; save it in that encoding"))?;
    Ok(text.trim_start_matches('\u{feff}'))
}

fn read_rows(bytes: &[u8], rows: &Rows, writer: &mut Writer) -> Result<()> {
    let tokens = |line: &[u8]| {
        ensure!(line.len() <= MAX_LINE, Data, "it has {} bytes, and the limit is {MAX_LINE}", line.len());
        let text = as_text(line)?.trim();
        ensure!(!text.starts_with('['), Data, "it begins a list, but each line must be one whole object");
        if text.is_empty() { Ok(None) } else { rows.tokens(text).map(Some) }
    };

    let mut lines = bytes.split(|&byte| byte == b'\n');
    let mut number = 0;
    loop {
        let block = next_block(&mut lines);
        if block.is_empty() {
            return Ok(());
        }
        let tokenized: Vec<Result<Option<Vec<Token>>>> = block.into_par_iter().map(tokens).collect();
        for row in tokenized {
            number += 1;
            if let Some(row) = row.map_err(|error| error.context(format!("on line {number}")))? {
                writer.add(&row, number)?;
            }
        }
        file::give_back(bytes);
    }
}

fn next_block<'a>(parts: &mut impl Iterator<Item = &'a [u8]>) -> Vec<&'a [u8]> {
    let mut block = Vec::new();
    let mut size = 0;
    while size < BLOCK
        && let Some(part) = parts.next()
    {
        size += part.len() + 1;
        block.push(part);
    }
    block
}

/// The length of the next piece of plain text. It ends with a line that has no space on either side of its break, where
/// tokenizers cut too, or else before a word.
fn piece_len(text: &[u8]) -> usize {
    let Some(beyond) = text.get(PIECE..).filter(|beyond| beyond.len() > PIECE) else { return text.len() };
    let beyond = &beyond[..PIECE];
    let is_word = |byte: u8| !byte.is_ascii_whitespace();
    let after_line = (3..PIECE).find(|&at| {
        let before = beyond[..at].strip_suffix(b"\n").map(|line| line.strip_suffix(b"\r").unwrap_or(line));
        is_word(beyond[at]) && before.is_some_and(|line| is_word(line[line.len() - 1]))
    });
    let before_word = || (1..PIECE).find(|&at| beyond[at] == b' ' && is_word(beyond[at - 1]));
    let between_characters = || beyond.iter().position(|byte| byte & 0xC0 != 0x80);
    PIECE + after_line.or_else(before_word).or_else(between_characters).unwrap_or(0)
}

fn read_text(bytes: &[u8], tokenizer: &Tokenizer, writer: &mut Writer) -> Result<()> {
    let tokens = |piece: &[u8]| -> Result<Vec<Token>> {
        let is_first = piece.as_ptr() == bytes.as_ptr();
        let encoding = tokenizer.encode(&as_text(piece)?.replace("\r\n", "\n"), is_first)?;
        Ok(encoding.ids.iter().map(|&number| Token::new(number, true)).collect())
    };

    let mut rest = bytes;
    let mut pieces = std::iter::from_fn(|| rest.split_off(..piece_len(rest)).filter(|piece| !piece.is_empty()));
    let mut pending = Vec::new();
    loop {
        let block = next_block(&mut pieces);
        if block.is_empty() {
            return if pending.len() > 1 { writer.add(&pending, 0) } else { Ok(()) };
        }
        pending.extend(block.into_par_iter().map(tokens).collect::<Result<Vec<_>>>()?.concat());

        let whole = pending.len() / writer.context * writer.context;
        for window in pending[..whole].chunks(writer.context) {
            writer.add(window, 0)?;
        }
        pending.drain(..whole);
        file::give_back(bytes);
    }
}
