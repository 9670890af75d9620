//! Language models in the folders that `transformers` saves, and the text that they learn from.

mod config;
mod corpus;
mod folder;
mod hub;
mod rows;
mod tokenizer;

pub use config::{Activation, Config, Family, Scaling};
pub use corpus::{Corpus, Token};
pub use folder::{Folder, HEAD};
pub use hub::{Found, find};
pub use tokenizer::Tokenizer;
