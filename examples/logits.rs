//! Writes a language model's logits for some tokens, to compare them with another library's:
//!
//! ```sh
//! cargo run --release --example logits -- HuggingFaceTB/SmolLM2-135M tokens.npz logits.npz
//! ```

use polyreme::nn::CausalAttention;
use polyreme::{DType, Error, ErrorKind, Executor, Graph, LanguageModel, Layout, Result, npz};

fn main() -> Result<()> {
    let usage =
        || Error::new(ErrorKind::Setting, "give a model, an .npz file with one i64[rows, length], and one to write");
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [model, input, output] = &arguments[..] else { return Err(usage()) };
    let (_, given) = npz::load(input)?.pop().ok_or_else(usage)?;

    let graph = Graph::new().training(false);
    let tokens = graph.input("tokens", DType::I64, &["batch".into(), "length".into()])?;
    let logits = LanguageModel::load(model)?.apply(&tokens, &CausalAttention::positions(&tokens)?)?;
    let program = graph.finish()?;

    let mut executor = Executor::new(&Layout::new())?;
    let mut scope = executor.start(&program)?;
    let fetched = executor.run(&program, &mut scope, &[("tokens", &given)], &[&logits])?.values()?;
    npz::save(output, &[("logits".to_owned(), fetched[0].clone())])
}
