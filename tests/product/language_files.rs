//! Models' folders and rows of text as people have them, and what is said of those that will not do.

use serde_json::{Value, json};

use crate::sandbox::Sandbox;

fn loss(sandbox: &Sandbox, rows: &str) -> f64 {
    sandbox.write("own.jsonl", rows);
    let line = "train llama --data own.jsonl --lora 1 --steps 1 --no-shuffle";
    assert_eq!(sandbox.warnings(&format!("{line} --metrics m")), [""; 0]);
    sandbox.losses_in("m")[0]
}

#[test]
fn a_mark_line_ends_empty_lines_and_letter_case_change_nothing() {
    let sandbox = Sandbox::with_language_models();
    let clean = String::from_utf8(sandbox.read("rows.jsonl")).unwrap();
    let saved = format!("\u{feff}\r\n{}  ", clean.replace('\n', "\r\n\r\n"));
    let respelt = clean.replace("\"text\"", "\"id\": 1, \"messages\": null, \"Text\"").replace("\"user\"", "\"User\"");
    assert_eq!([loss(&sandbox, &saved), loss(&sandbox, &respelt)], [loss(&sandbox, &clean); 2]);
}

#[test]
fn a_chat_may_be_split_into_a_prompt_and_a_completion_and_its_content_into_parts() {
    let sandbox = Sandbox::with_language_models();
    let question = json!({ "role": "user", "content": "one sail" });
    let answer = json!({ "role": "assistant", "content": "fair wind" });
    let parts = json!({ "role": "user", "content": [{ "type": "text", "text": "one " }, { "text": "sail" }] });
    let expected = loss(&sandbox, &json!({ "messages": [question, answer] }).to_string());
    assert_eq!(loss(&sandbox, &json!({ "prompt": [parts], "completion": [answer] }).to_string()), expected);
}

#[test]
fn turns_are_found_where_a_template_does_not_just_append_them() {
    let sandbox = Sandbox::with_language_models();
    let rows = String::from_utf8(sandbox.read("rows.jsonl")).unwrap();
    let expected = loss(&sandbox, &rows);

    let template = String::from_utf8(sandbox.read("llama/chat_template.jinja")).unwrap();
    let thinking = template.replace("<turn>ASSISTANT\n", "<turn>ASSISTANT\n<think>");
    let marked = format!("{{% generation %}}{template}{{% endgeneration %}}");
    for other in [thinking, marked] {
        sandbox.write("llama/chat_template.jinja", other);
        assert_eq!(loss(&sandbox, &rows), expected);
    }

    std::fs::remove_file(sandbox.path("llama/chat_template.jinja")).unwrap();
    sandbox.change_json("llama/tokenizer_config.json", json!({ "chat_template": template }));
    assert_eq!(loss(&sandbox, &rows), expected);
}

#[test]
fn a_published_name_is_found_in_the_cache() {
    let sandbox = Sandbox::with_language_models();
    sandbox.copy_folder(&sandbox.path("llama"), "home/hub/models--ships--Trireme-1.5B/snapshots/abc");
    std::fs::create_dir(sandbox.path("home/hub/models--ships--Trireme-1.5B/refs")).unwrap();
    sandbox.write("home/hub/models--ships--Trireme-1.5B/refs/main", "abc");
    let evaluate = |name: &str| {
        let mut command = sandbox.command(&format!("eval {name} --data rows.jsonl"));
        command.env("HF_HOME", "home").env_remove("HF_HUB_CACHE").env_remove("HUGGINGFACE_HUB_CACHE");
        let output = command.output().unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    assert_eq!([evaluate("ships/Trireme-1.5B"), evaluate("Trireme-1.5B")], [evaluate("llama"), evaluate("llama")]);
    assert!(evaluate("ships/Bireme").contains("hf download ships/Bireme"));
}

#[test]
fn an_adapter_of_a_model_with_the_same_shapes_and_other_weights_is_warned_of() {
    let sandbox = Sandbox::with_language_models();
    let train = "train llama --data rows.jsonl --steps 1";
    sandbox.run(&format!("{train} --lora 2 --save adapter"));
    sandbox.run(&format!("{train} --lr 0.1 --save twin"));
    sandbox.run(&format!("{train} --lr 0 --save rounded --save-dtype bf16"));

    for command in ["generate {} --prompt a --max-tokens 1", "eval {} --data rows.jsonl"] {
        let warnings = |model: &str| sandbox.warnings(&format!("{} --adapter adapter", command.replace("{}", model)));
        assert_eq!(warnings("twin"), ["warning: the adapter was trained on llama, which has other weights than twin"]);
        assert_eq!([warnings("./llama"), warnings("rounded")].concat(), [""; 0]);
    }
}

#[test]
fn faulty_rows_are_named_by_their_line() {
    let sandbox = Sandbox::with_language_models();
    let turn =
        |role: &str| json!({ "messages": [{ "role": role, "content": "a" }, { "role": "assistant", "content": "b" }] });
    let faults = [
        "{\"text\": \"a\"".to_owned(),
        "[{\"text\": \"a\"}]".to_owned(),
        json!({ "question": "a", "answer": "b" }).to_string(),
        json!({ "prompt": "a" }).to_string(),
        json!({ "messages": [{ "from": "human", "value": "a" }] }).to_string(),
        json!({ "messages": [{ "role": "user" }] }).to_string(),
        turn("human").to_string(),
        turn("tool").to_string(),
    ];
    let mut said = Vec::new();
    for fault in faults {
        sandbox.write("bad.jsonl", format!("{{\"text\": \"a\"}}\n\n{fault}\n"));
        said.push(sandbox.refusal("train llama --data bad.jsonl"));
    }

    let unanswered = json!({ "messages": [{ "role": "user", "content": "a" }] });
    sandbox.write("none.jsonl", format!("{unanswered}\n"));
    sandbox.write("some.jsonl", format!("{{\"text\": \"a\"}}\n{unanswered}\n{unanswered}\n"));
    said.push(sandbox.refusal("train llama --data none.jsonl"));
    for line in ["llama --data some.jsonl", "llama --data rows.jsonl --context 30", "gpt --data rows.jsonl --steps 1"] {
        said.push(format!("$ polyreme train {line}\n{}\n", sandbox.warnings(&format!("train {line}")).join("\n")));
    }
    insta::assert_snapshot!(said.join("\n"));
}

#[test]
fn a_setting_that_is_not_implemented_is_refused_by_name() {
    let changes: [(&str, Value); 14] = [
        ("llama/config.json", json!({ "model_type": "gemma2" })),
        ("llama/config.json", json!({ "rope_scaling": { "type": "yarn", "factor": 4 } })),
        ("llama/config.json", json!({ "partial_rotary_factor": 0.5 })),
        ("llama/config.json", json!({ "hidden_act": "relu2" })),
        ("llama/config.json", json!({ "quantization_config": { "bits": 4 } })),
        ("llama/config.json", json!({ "architectures": ["LlamaForSequenceClassification"] })),
        ("llama/config.json", json!({ "num_hidden_layers": 1 })),
        ("llama/config.json", json!({ "num_hidden_layers": 3 })),
        ("llama/config.json", json!({ "num_hidden_layers": 1_000_000 })),
        ("llama/config.json", json!({ "intermediate_size": 25 })),
        ("llama/config.json", json!({ "num_key_value_heads": 0 })),
        ("llama-adapter/adapter_config.json", json!({ "use_dora": true })),
        ("llama-adapter/adapter_config.json", json!({ "modules_to_save": ["lm_head"] })),
        ("llama-adapter/adapter_config.json", json!({ "r": 4 })),
    ];
    let refusals = changes.map(|(file, entries)| {
        let sandbox = Sandbox::with_language_models();
        sandbox.change_json(file, entries.clone());
        format!("{entries}\n{}", sandbox.refusal("eval llama --adapter llama-adapter --data rows.jsonl"))
    });
    insta::assert_snapshot!(refusals.join("\n"));
}

#[test]
fn missing_files_and_wrong_calls_are_named() {
    let sandbox = Sandbox::with_language_models();
    let shard = "qwen2/model-00002-of-00002.safetensors";
    for file in [shard, "qwen3/model.safetensors", "biased/tokenizer.json", "gpt2/chat_template.jinja"] {
        std::fs::remove_file(sandbox.path(file)).unwrap();
    }
    let calls = [
        "generate qwen2 --prompt a",
        "generate qwen3 --prompt a",
        "generate biased --prompt a",
        "generate gpt2 --prompt a --chat",
        "generate llama-adapter --prompt a",
        "generate llama --prompt a --adapter mistral",
        "generate llama --prompt a --adapter gpt2-adapter",
        "generate mistral --prompt a --adapter llama-adapter",
        "generate llama --prompt a --top-p 2",
        "train llama",
        "train gpt2 --data rows.jsonl --context 100",
        "train llama --data rows.jsonl --shift-labels",
        "train llama --data rows.jsonl --lora 0",
        "train llama --data rows.jsonl --lora 2 --lora-targets query",
        "train llama --data rows.jsonl --lora 2 --freeze *norm*",
        "train llama --data rows.jsonl --lora 2 --save llama",
        "train llama --data rows.jsonl --save llama-adapter",
        "train llama --data rows.jsonl --save tuned.gguf",
        "train llama --data rows.jsonl --save tuned --merge",
    ];
    insta::assert_snapshot!(calls.map(|call| sandbox.refusal(call)).join("\n"));
}
