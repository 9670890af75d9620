//! Language models train and write as in `transformers` and PEFT. `tests/fixtures/make_language.py` records what those do.

use polyreme::optim::Optimizer;
use polyreme::{Array, DataLoader, Evaluator, Event, Generator, LanguageModel, Length, Lora, Result, Trainer, Weights};
use serde_json::{Map, Value, json};

use crate::sandbox::{Sandbox, assert_close};

const STEPS: &str = "--data rows.jsonl --batch-size 3 --no-shuffle --optimizer sgd --lr 0.1 --threads 1";

/// By the model, and any adapter's flag.
fn recorded(sandbox: &Sandbox) -> Map<String, Value> {
    serde_json::from_slice(&sandbox.read("transformers.json")).unwrap()
}

fn loss_of(sandbox: &Sandbox, model: &str, adapter: Option<&str>) -> Result<f64> {
    let model = LanguageModel::load(sandbox.path(model))?;
    let loader = DataLoader::new(model.data(sandbox.path("rows.jsonl"), None)?).batch_size(4);
    let mut evaluator = Evaluator::new(model);
    if let Some(folder) = adapter {
        evaluator = evaluator.lora(Lora::load(sandbox.path(folder))?);
    }
    let evaluation = evaluator.run(loader)?;
    assert_eq!((evaluation.samples, evaluation.perplexity), (7, Some(evaluation.loss.exp())));
    Ok(evaluation.loss)
}

#[test]
fn each_family_trains_to_the_same_losses_and_is_saved_whole() -> Result<()> {
    for (model, expected) in recorded(&Sandbox::with_language_models()) {
        let sandbox = Sandbox::with_language_models();
        let losses = sandbox.losses(&format!("train {model} {STEPS} --save saved"));
        assert_close(&losses, &serde_json::from_value::<Vec<f64>>(expected["losses"].clone()).unwrap(), 1e-5);

        let mut afterwards = Vec::new();
        match model.split_once(' ') {
            Some((base, _)) => {
                sandbox.run(&format!("train {model} {STEPS} --save merged --merge"));
                afterwards.push(loss_of(&sandbox, base, Some("saved"))?);
                afterwards.push(loss_of(&sandbox, "merged", None)?);
            }
            None => afterwards.push(loss_of(&sandbox, "saved", None)?),
        }
        for loss in afterwards {
            assert_close(&[loss], &[expected["afterwards"].as_f64().unwrap()], 1e-5);
        }
    }
    Ok(())
}

#[test]
fn each_family_writes_the_same_text() {
    let sandbox = Sandbox::with_language_models();
    for (model, expected) in recorded(&sandbox) {
        let mut command = sandbox.command(&format!("generate {model} --max-tokens 12 --prompt"));
        let output = command.arg("a ship has").output().unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        assert_eq!(text.strip_suffix('\n'), expected["text"].as_str(), "{model}");
    }
}

#[test]
fn drawn_text_follows_the_seed_and_comes_in_pieces() -> Result<()> {
    let sandbox = Sandbox::with_language_models();
    let model = LanguageModel::load(sandbox.path("qwen3"))?;
    let write = |seed: u64, top_p: f64| -> Result<String> {
        let mut generator = Generator::new(model.clone()).temperature(1.0).top_p(top_p).seed(seed).max_tokens(20);
        let mut pieces = Vec::new();
        let text = generator.run("a ship", |piece| {
            pieces.push(piece.to_owned());
            Ok(())
        })?;
        assert!(pieces.len() > 1 && pieces.concat() == text);
        Ok(text)
    };
    assert_eq!(write(1, 0.9)?, write(1, 0.9)?);
    assert_ne!(write(1, 0.9)?, write(2, 0.9)?);
    assert_eq!(write(1, 1e-9)?, Generator::new(model.clone()).max_tokens(20).run("a ship", |_| Ok(()))?);
    Ok(())
}

#[test]
fn a_model_answers_as_it_has_been_taught_and_then_stops() {
    let sandbox = Sandbox::with_language_models();
    let chat = |question: &str, answer: &str| json!({ "messages": [{ "role": "user", "content": question }, { "role": "assistant", "content": answer }] });
    // The long prompt is read in two parts.
    let long = "oars,".repeat(200);
    sandbox.change_json("mistral/config.json", json!({ "max_position_embeddings": 2000, "sliding_window": 40 }));
    sandbox.write("chats.jsonl", format!("{}\n{}\n", chat("sail", "fair wind"), chat(&long, "pulls hard")));
    sandbox.run("train mistral --data chats.jsonl --steps 60 --lr 0.02 --save taught --threads 1");
    assert_eq!(sandbox.run("generate taught --chat --prompt sail"), "fair wind\n");
    assert_eq!(sandbox.run(&format!("generate taught --chat --prompt {long}")), "pulls hard\n");
}

#[test]
fn plain_text_is_cut_into_rows_of_the_same_tokens_however_long_it_is() -> Result<()> {
    let sandbox = Sandbox::with_language_models();
    let model = LanguageModel::load(sandbox.path("llama"))?;
    let tokens = |text: &str, context: usize| -> Result<Vec<Vec<f64>>> {
        sandbox.write("book.txt", text);
        let mut rows = Vec::new();
        for batch in
            &mut DataLoader::new(model.data(sandbox.path("book.txt"), Some(context))?).batch_size(1).shuffle(false)
        {
            let batch = batch?;
            let mut row = vec![batch.get("x")?.to_array()?.to_f64s()[0]];
            row.extend(batch.get("label")?.to_array()?.to_f64s().into_iter().filter(|&label| label >= 0.0));
            rows.push(row);
        }
        Ok(rows)
    };

    // The tokenizer gets this in several pieces.
    let line = "the crew pulls hard to Délos\n";
    let once = tokens(line, 100)?.concat();
    let expected = [&once[..1], &once[1..].repeat(7000)].concat();
    let rows = tokens(&format!("\u{feff}{}", line.replace('\n', "\r\n").repeat(7000)), 1009)?;
    assert!(rows.iter().eq(expected.chunks(1009)));
    Ok(())
}

#[test]
fn steps_count_rows_and_tokens_and_not_padding() -> Result<()> {
    let sandbox = Sandbox::with_language_models();
    let model = LanguageModel::load(sandbox.path("llama"))?;
    // Each has a first token, and a last that is only a label.
    sandbox.write("short.jsonl", "{\"text\": \"a\"}\n{\"prompt\": \"1234\", \"completion\": \"5\"}\n");
    let loader = DataLoader::new(model.data(sandbox.path("short.jsonl"), None)?);
    let mut counts = Vec::new();
    let observer = |event: &Event| {
        if let Event::Step(step) = event {
            counts.push((step.samples, step.tokens, step.counted));
        }
    };
    Trainer::new(model, Optimizer::sgd(0.1)).on_event(observer).fit(loader, Length::Steps(1))?;
    assert_eq!(counts, [(2, Some(8), 4.0)]);

    let (_, output, errors) = sandbox.call("train llama --data rows.jsonl --eval-data rows.jsonl --batch-size 2");
    assert!(errors.contains(" tokens/s") && output.contains("perplexity"), "{output}{errors}");
    Ok(())
}

#[test]
fn tokens_in_arrays_train_like_text() -> Result<()> {
    let sandbox = Sandbox::with_language_models();
    sandbox.write("one.jsonl", "{\"text\": \"12\"}\n");
    let model = LanguageModel::load(sandbox.path("llama"))?;
    let batch = (&mut DataLoader::new(model.data(sandbox.path("one.jsonl"), None)?)).into_iter().next().unwrap()?;
    let field = |name| -> Result<(&str, Array)> { Ok((name, batch.get(name)?.narrow(1, 0, 3)?.to_array()?)) };
    sandbox.npz("one.npz", &[field("x")?, field("label")?]);

    let losses = |data: &str| sandbox.losses(&format!("train llama --data {data} --steps 2 --lr 0.01"));
    assert_close(&losses("one.npz"), &losses("one.jsonl"), 1e-5);
    Ok(())
}

#[test]
fn frozen_weights_are_saved_as_they_were_stored_and_others_as_asked() -> Result<()> {
    let sandbox = Sandbox::with_language_models();
    let original = Weights::load(sandbox.path("qwen2"))?;
    for (flags, dtype) in [("", "f32"), ("--save-dtype bf16", "bf16")] {
        sandbox.run(&format!("train qwen2 {STEPS} --train-only *.mlp.* --save Qwen2-0.5B {flags}"));
        let saved = Weights::load(sandbox.path("Qwen2-0.5B"))?;
        assert_eq!(saved.iter().count(), original.iter().count());
        for (name, array) in saved.iter() {
            let has_learnt = name.contains(".mlp.");
            assert_eq!(array.dtype().to_string(), if has_learnt { dtype } else { "bf16" });
            assert_eq!(array.to_f64s() != original.get(name).unwrap().to_f64s(), has_learnt, "{name}");
        }
    }
    Ok(())
}
